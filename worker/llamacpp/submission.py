"""Work for the loop's thread, as the event loop awaits it."""

from collections.abc import AsyncGenerator

from cluster.contract import TokenBatch
from worker.llamacpp.generation import Generation
from worker.llamacpp.loop import Errand, Loop
from worker.stream import Stream


async def submitted(loop: Loop, work: Generation | Errand) -> AsyncGenerator[TokenBatch, None]:
    """Its batches. Closing the generator cancels the work."""
    stream = Stream()
    loop.submit(work, stream)
    try:
        while True:
            batch = await stream.read()
            yield batch
            if batch.finish:
                return
    finally:
        loop.cancel(work)


async def complete(loop: Loop, errand: Errand) -> None:
    async for _ in submitted(loop, errand):
        pass
