"""One run of a request on one replica."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from cluster.errors import EngineError, UnavailableError
from cluster.protocol.engine import EngineRequest, GenerateRequest, PoolingOutput, TokenBatch
from cluster.protocol.replica import Origin, ReplicaOutput
from cluster.tracing import Trace
from router.fleet.admission import Admission, Assignment


@dataclass(frozen=True, slots=True)
class Started:
    """A replica's first output follows. After a move to another it comes again."""

    origin: Origin


async def attempt(
    admission: Admission,
    assignment: Assignment,
    request: EngineRequest,
    trace: Trace | None,
    *,
    pinned: bool,
    most_silence_s: float = math.inf,
    on_message: Callable[[], None] = lambda: None,
    is_paused: Callable[[], bool] = lambda: False,
) -> AsyncGenerator[Started | TokenBatch | PoolingOutput, None]:
    """Unless it is `pinned` to the lease's replica, Serve chooses one by its load."""
    balancer, lease = assignment.balancer, assignment.lease
    silence, first = min(admission.limits.stall_timeout_s, most_silence_s), True
    replica = lease.replica if pinned or lease.steered else None
    async with aclosing(balancer.pool.run(request, replica, trace)) as messages:
        while True:
            lease.asked_at = time.monotonic()
            try:
                async with asyncio.timeout(silence):
                    message = await anext(messages)
            except (UnavailableError, TimeoutError, StopAsyncIteration) as error:
                # A replica that ends a stream because it was told to is well.
                if replica and (isinstance(error, TimeoutError) or not is_paused()):
                    balancer.eject(replica)
                if isinstance(error, TimeoutError):
                    raise UnavailableError(f"A replica was silent for {silence:g} s.") from None
                raise UnavailableError(str(error) or "A replica left mid-answer.") from None
            lease.asked_at = math.inf
            replica = message.origin.replica if message.origin else replica
            admission.hear(assignment, message)
            if isinstance(message, ReplicaOutput):
                output = message.output
                if isinstance(request, GenerateRequest) and isinstance(output, TokenBatch):
                    _check_logprobs(request, output, first)
                if message.origin:
                    yield Started(message.origin)
                yield output
                if isinstance(output, PoolingOutput) or output.finish:
                    return
                first = False
            on_message()


def _check_logprobs(request: GenerateRequest, batch: TokenBatch, first: bool) -> None:
    """With one too many or too few, every later score would be shown beside the wrong token."""
    counts = []
    if request.logprobs is not None:
        counts.append((len(batch.logprobs), len(batch.ids)))
    if request.prompt_logprobs is not None and first and batch.ids:
        counts.append((len(batch.prompt_logprobs), len(request.prompt) - 1))
    for sent, due in counts:
        if sent != due:
            raise EngineError(f"The engine sent {sent} logprobs for {due} tokens.")
