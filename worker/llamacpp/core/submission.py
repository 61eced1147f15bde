"""Work for the loop's thread, as the event loop awaits it."""

from collections.abc import AsyncGenerator

from cluster.protocol.engine import TokenBatch
from worker.llamacpp.core.loop import BackgroundJob, Loop
from worker.llamacpp.core.request_state import RequestState
from worker.stream import Stream


async def submitted(
    loop: Loop, work: RequestState | BackgroundJob
) -> AsyncGenerator[TokenBatch, None]:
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


async def complete(loop: Loop, job: BackgroundJob) -> None:
    async for _ in submitted(loop, job):
        pass
