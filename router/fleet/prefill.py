"""Has a long prompt read in a prefill pool, from which its decoding replica takes the cache."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import aclosing
from dataclasses import dataclass, replace

from cluster.errors import TokenyardError, UnavailableError
from cluster.protocol.engine import GenerateRequest, TokenBatch
from cluster.protocol.prefix import BLOCK_TOKENS
from cluster.tracing import Trace
from router.fleet.admission import Admission, Assignment, QueuedRequest
from router.fleet.attempt import attempt
from router.fleet.kv_source import best_source, can_share
from router.fleet.routing import Routing
from router.telemetry.request_metrics import PrefillOutcome

logger = logging.getLogger(__name__)

# A replica sends a message each second. Giving up on one costs only the work that it has done.
_SILENCE_S = 5.0
_CHECK_EVERY_S = 0.1


@dataclass(frozen=True, slots=True)
class Prefill:
    outcome: PrefillOutcome
    source: str | None = None
    cached_tokens: int = 0  # Those that it did not have to compute.


async def prefill(
    admission: Admission,
    decoding: QueuedRequest,
    request: GenerateRequest,
    least_tokens: int,
    trace: Trace | None,
) -> Prefill | None:
    """For a request that has its decoding slot, and so has had its turn in the queue.

    None if it has no use for a prefill pool. It never waits for one, and no failure there is its.
    """
    pools = _useful_pools(admission, decoding, request, least_tokens)
    if not pools:
        return None
    assert decoding.routing
    reading = _reading(request)
    routing = Routing.of(reading, decoding.routing.affinity_key)
    queued = QueuedRequest(replace(decoding.lane, pools=pools), lambda: pools, routing)
    if (assignment := admission.try_acquire(queued)) is None:
        admission.pass_over(decoding, pools)
        return Prefill("skipped")
    reading = replace(reading, kv_source=best_source(admission, assignment))
    try:
        cached = await _unless_stranded(_read(admission, assignment, reading, trace), assignment)
    except TokenyardError as error:
        logger.warning("A prefill failed, and the decoding replica does it: %s", error)
        return Prefill("failed")
    finally:
        admission.release(queued)
    return Prefill("done", assignment.balancer.pool.address(assignment.lease.replica), cached)


async def _read(
    admission: Admission, assignment: Assignment, reading: GenerateRequest, trace: Trace | None
) -> int:
    events = attempt(admission, assignment, reading, trace, pinned=True, most_silence_s=_SILENCE_S)
    async with aclosing(events):
        return sum([each.cached_tokens async for each in events if isinstance(each, TokenBatch)])


async def _unless_stranded(work: Coroutine[None, None, int], assignment: Assignment) -> int:
    """Serve keeps a call whose replica is gone until there is another, which may take minutes."""
    task, lease = asyncio.create_task(work), assignment.lease
    try:
        while not (await asyncio.wait([task], timeout=_CHECK_EVERY_S))[0]:
            if not (lease.heard or assignment.balancer.is_listed(lease.replica)):
                raise UnavailableError("Its replica is gone.")
        return task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])


def _reading(request: GenerateRequest) -> GenerateRequest:
    """The decoding replica computes the last token itself, so a state must end just before it."""
    prompt = request.prompt[:-1]
    if not prompt or any(placed.end >= len(prompt) for placed in request.media):
        prompt = request.prompt
    return GenerateRequest(
        f"{request.id}-prefill",
        prompt,
        max_tokens=1,
        cache_salt=request.cache_salt,
        media=request.media,
        adapter=request.adapter,
    )


def _useful_pools(
    admission: Admission, decoding: QueuedRequest, request: GenerateRequest, least_tokens: int
) -> tuple[str, ...]:
    assert decoding.assignment
    target, lease = decoding.assignment.balancer, decoding.assignment.lease
    pools = {name: pool for name, pool in admission.pools.items() if pool.role == "prefill"}
    # Scores of a prompt come only from computing it.
    if not (pools and request.keep_prefix) or request.inspection:
        return ()
    if request.prompt_logprobs is not None or not can_share(target, target):
        return ()
    held = [holding.blocks for holding in lease.holdings.values() if holding.reported]
    if len(request.prompt) - max(held, default=0) * BLOCK_TOKENS < least_tokens:
        return ()
    needs = _reading(request).needs
    return tuple(
        name
        for name, pool in pools.items()
        if pool.info is None  # It has never run, and is woken.
        or (
            can_share(pool, target)
            and needs <= pool.info.capabilities
            and len(request.prompt) < pool.info.context_length
        )
    )
