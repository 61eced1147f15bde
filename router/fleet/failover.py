"""A model's fleet as one engine, whose streams outlive the replicas that they run on."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from cluster.errors import EngineError, RequestError, UnavailableError
from cluster.protocol.capability import refusal
from cluster.protocol.engine import Adapter, EngineInfo, Request, TokenBatch
from router.fleet.admission import Admission, QueuedRequest, SlotLease
from router.fleet.fair_queue import Lane
from router.telemetry.record import current_record
from router.tenants.caller import Caller

logger = logging.getLogger(__name__)

# A request that kills each replica that it meets must not be shown to all of them.
MAX_RETRIES = 2


class Failover:
    """The engine of one API request."""

    def __init__(
        self,
        admission: Admission,
        caller: Caller,
        spend: Callable[[int], None],
        by_prefix: bool,
        adapter: Adapter | None = None,
    ) -> None:
        if caller.pool is not None and caller.pool not in admission.pools:
            known = ", ".join(admission.pools)
            raise RequestError(f"This model has no pool {caller.pool!r}. It has: {known}.")
        self._admission = admission
        self._caller = caller
        self._spend = spend
        self._by_prefix = by_prefix
        self._adapter = adapter
        self._pools = tuple(admission.pools) if caller.pool is None else (caller.pool,)
        self._begun = False

    async def info(self) -> EngineInfo:
        """The shortest context of the pools, so that any can take over, and all that any can do."""
        if not self._known():
            # Only a running replica can say. Waiting for one is queueing like any other.
            async with self._admission.slot_lease(self._queued(Request("", (), 1), self._pools)):
                pass
        infos = self._known().values()
        return replace(
            max(infos, key=lambda info: info.layers),  # Not every engine tells the model's shape.
            context_length=min(info.context_length for info in infos),
            capabilities=frozenset().union(*(info.capabilities for info in infos)),
        )

    async def generate(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        request = replace(request, cache_salt=_salt(self._caller, request), adapter=self._adapter)
        generated = list(request.generated)
        for retries in range(MAX_RETRIES + 1):
            async with self._able_slot_lease(request, resumed=retries > 0) as (queued, slot_lease):
                self._begun = True
                if not retries:
                    self._spend(len(request.prompt))
                try:
                    async with aclosing(self._attempt(queued, slot_lease)) as batches:
                        async for batch in batches:
                            generated += batch.ids
                            yield batch
                    return
                except UnavailableError as error:
                    cause = error
                    current_record().failed_over()
                    logger.warning("A stream broke after %d tokens: %s", len(generated), error)
            if generated:
                request = replace(request, generated=tuple(generated), prompt_logprobs=None)
        raise UnavailableError(
            f"The answer is not whole: {MAX_RETRIES + 1} replicas failed. {cause}"
        )

    @asynccontextmanager
    async def _able_slot_lease(
        self, request: Request, resumed: bool
    ) -> AsyncIterator[tuple[QueuedRequest, SlotLease]]:
        """A pool that wakes for the first time may turn out unable, and is then passed over."""
        while True:
            queued = self._queued(request, self._able(request), resumed)
            async with self._admission.slot_lease(queued) as slot_lease:
                # Until the pool has proved able, the tenant has had nothing of it.
                self._admission.charge(queued, -queued.cost)
                if slot_lease.pool in self._able(request):
                    self._admission.charge(queued, queued.cost)
                    yield queued, slot_lease
                    return

    async def _attempt(
        self, queued: QueuedRequest, slot_lease: SlotLease
    ) -> AsyncGenerator[TokenBatch, None]:
        balancer, request = self._admission.pools[slot_lease.pool], queued.request
        silence = self._admission.limits.stall_timeout_s
        lease, first = slot_lease.lease, True
        replica = lease.replica if self._by_prefix or lease.steered else None
        async with aclosing(balancer.pool.generate(request, replica)) as batches:
            while True:
                lease.asked_at = time.monotonic()
                try:
                    async with asyncio.timeout(silence):
                        batch = await anext(batches)
                except (UnavailableError, TimeoutError, StopAsyncIteration) as error:
                    if replica:
                        balancer.eject(replica)
                    if isinstance(error, TimeoutError):
                        raise UnavailableError(f"A replica was silent for {silence:g} s.") from None
                    raise UnavailableError(str(error) or "A replica left mid-answer.") from None
                lease.asked_at = math.inf
                if batch.ids:
                    _check_logprobs(request, batch, first)
                    first = False
                replica = batch.origin.replica if batch.origin else replica
                # Only the engine knows how many tokens the prompt's media came to.
                tokens = len(batch.ids) + (0 if request.generated else batch.media_tokens)
                self._admission.charge(queued, tokens)
                self._spend(tokens)
                self._admission.hear(slot_lease, batch)
                if batch.ids or batch.finish:
                    yield replace(batch, cached_tokens=0) if request.generated else batch
                if batch.finish:
                    return

    def _queued(
        self, request: Request, pools: tuple[str, ...], resumed: bool = False
    ) -> QueuedRequest:
        lane = Lane(self._caller.key.tenant, math.inf if resumed else self._caller.priority, pools)
        cost = 0 if resumed else len(request.prompt)  # A lost replica is not the tenant's doing.
        return QueuedRequest(lane, self._caller.key.weight, request, lambda: self._begun, cost)

    def _known(self) -> dict[str, EngineInfo]:
        pools = self._admission.pools
        return {name: info for name in self._pools if (info := pools[name].info)}

    def _able(self, request: Request) -> tuple[str, ...]:
        """The pools that can run the request. One that has never run is taken to be able."""
        needs, length = request.needs, request.length
        unable = {
            name
            for name, info in self._known().items()
            if not needs <= info.capabilities or length > info.context_length
        }
        if able := tuple(name for name in self._pools if name not in unable):
            return able
        if request.generated:
            raise UnavailableError("The answer is not whole: no pool can go on with it exactly.")
        lacks = {name: needs - info.capabilities for name, info in self._known().items()}
        raise refusal(min(lacks.values(), key=len) or needs)


def _check_logprobs(request: Request, batch: TokenBatch, first: bool) -> None:
    """With one too many or too few, every later score would be shown beside the wrong token."""
    counts = []
    if request.logprobs is not None:
        counts.append((len(batch.logprobs), len(batch.ids)))
    if request.prompt_logprobs is not None and first:
        counts.append((len(batch.prompt_logprobs), len(request.prompt) - 1))
    for sent, due in counts:
        if sent != due:
            raise EngineError(f"The engine sent {sent} logprobs for {due} tokens.")


def _salt(caller: Caller, request: Request) -> str:
    """A request's own salt narrows its tenant's. As JSON, no pair can pass for another salt."""
    own = request.cache_salt
    return json.dumps([caller.cache_salt, own]) if own else caller.cache_salt
