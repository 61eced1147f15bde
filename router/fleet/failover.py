"""A model's fleet as one engine, whose streams outlive the replicas that they run on."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from cluster.errors import EngineError, RequestError, UnavailableError
from cluster.protocol.capability import refusal
from cluster.protocol.engine import (
    Adapter,
    EngineInfo,
    EngineRequest,
    GenerateRequest,
    PoolingOutput,
    TokenBatch,
)
from cluster.protocol.replica import Origin, ReplicaOutput
from router.context.request import RequestContext
from router.context.usage import UsageEvent
from router.fleet.admission import Admission, Assignment, QueuedRequest
from router.fleet.fair_queue import Lane
from router.fleet.routing import Routing
from router.tenants.caller import Caller

logger = logging.getLogger(__name__)

# A request that kills each replica that it meets must not be shown to all of them.
MAX_RETRIES = 2


@dataclass(frozen=True, slots=True)
class Admitted:
    """The request has left the queue for a replica. It comes once, and first."""


@dataclass(frozen=True, slots=True)
class Started:
    """A replica's first output follows. After a failover it comes again."""

    origin: Origin


Event = Admitted | Started | TokenBatch | PoolingOutput


class Failover:
    """The engine of one API request."""

    def __init__(
        self,
        admission: Admission,
        context: RequestContext,
        *,
        by_prefix: bool = False,
        adapter: Adapter | None = None,
        on_failover: Callable[[], None] = lambda: None,
    ) -> None:
        self._admission = admission
        self._context = context
        self._caller = context.caller
        self._by_prefix = by_prefix
        self._adapter = adapter
        self._on_failover = on_failover
        self._begun = False
        self._allowed_pools()

    def charge(self, event: UsageEvent) -> None:
        """Count usage against the tenant's fair share."""
        key = self._caller.key
        self._admission.charge(key.tenant, event.total / key.weight)

    async def ready(self) -> EngineInfo:
        """The shortest context of the pools, so that any can take over, and all that any can do.

        Only a replica can say, so a model that has never run is woken. That wait is queueing like
        any other.
        """
        while not (infos := self._known().values()):
            lane = self._lane(self._allowed_pools(), self._caller.priority)
            with self._context.queueing(to_run=False):
                await self._admission.wait(QueuedRequest(lane, self._allowed_pools))
        return replace(
            max(infos, key=lambda info: info.layers),  # Not every engine tells the model's shape.
            context_length=min(info.context_length for info in infos),
            capabilities=frozenset().union(*(info.capabilities for info in infos)),
        )

    async def run(
        self, request: EngineRequest, affinity_key: int = 0
    ) -> AsyncGenerator[Event, None]:
        """It ends with a finish reason or vectors, or else with an error. Closing it cancels."""
        request = replace(request, cache_salt=_salt(self._caller, request), adapter=self._adapter)
        generated: list[int] = []
        for retries in range(MAX_RETRIES + 1):
            async with self._slot(request, affinity_key, resumed=retries > 0) as assignment:
                self._begun = True
                if not retries:
                    yield Admitted()
                try:
                    async with aclosing(self._attempt(request, assignment)) as events:
                        async for event in events:
                            if isinstance(event, TokenBatch):
                                generated += event.ids
                            yield event
                    return
                except UnavailableError as error:
                    cause = error
                    self._on_failover()
                    logger.warning("A stream broke: %s", error)
            if generated and isinstance(request, GenerateRequest):
                so_far, generated = (*request.generated, *generated), []
                request = replace(request, generated=so_far, prompt_logprobs=None)
        raise UnavailableError(
            f"The answer is not whole: {MAX_RETRIES + 1} replicas failed. {cause}"
        )

    @asynccontextmanager
    async def _slot(
        self, request: EngineRequest, affinity_key: int, resumed: bool
    ) -> AsyncIterator[Assignment]:
        """A pool that wakes for the first time may turn out unable, and is then passed over."""
        # A lost replica is not the tenant's doing, so a resumed stream goes first, at no cost.
        priority = math.inf if resumed else self._caller.priority
        cost = 0 if resumed else request.prompt_tokens / self._caller.key.weight
        routing = Routing.of(request, affinity_key)
        while True:
            queued = QueuedRequest(
                self._lane(self._able_pools(request), priority),
                lambda: self._able_pools(request),
                routing,
                cost,
                lambda: self._begun,
            )
            with self._context.queueing(to_run=True):
                assignment = await self._admission.acquire(queued)
            try:
                if assignment.pool in self._able_pools(request):
                    yield assignment
                    return
            finally:
                self._admission.release(queued)

    async def _attempt(
        self, request: EngineRequest, assignment: Assignment
    ) -> AsyncGenerator[Event, None]:
        balancer, lease = assignment.balancer, assignment.lease
        silence, first = self._admission.limits.stall_timeout_s, True
        replica = lease.replica if self._by_prefix or lease.steered else None
        async with aclosing(balancer.pool.run(request, replica, self._context.trace)) as messages:
            while True:
                lease.asked_at = time.monotonic()
                try:
                    async with asyncio.timeout(silence):
                        message = await anext(messages)
                except (UnavailableError, TimeoutError, StopAsyncIteration) as error:
                    if replica:
                        balancer.eject(replica)
                    if isinstance(error, TimeoutError):
                        raise UnavailableError(f"A replica was silent for {silence:g} s.") from None
                    raise UnavailableError(str(error) or "A replica left mid-answer.") from None
                lease.asked_at = math.inf
                replica = message.origin.replica if message.origin else replica
                self._admission.hear(assignment, message)
                if not isinstance(message, ReplicaOutput):
                    continue
                output = message.output
                if isinstance(request, GenerateRequest) and isinstance(output, TokenBatch):
                    _check_logprobs(request, output, first)
                if message.origin:
                    yield Started(message.origin)
                yield output
                if isinstance(output, PoolingOutput) or output.finish:
                    return
                first = False

    def _lane(self, pools: tuple[str, ...], priority: float) -> Lane:
        return Lane(self._caller.key.tenant, priority, pools)

    def _allowed_pools(self) -> tuple[str, ...]:
        pools, asked = tuple(self._admission.pools), self._caller.pool
        if asked is not None and asked not in pools:
            raise RequestError(f"This model has no pool {asked!r}. It has: {', '.join(pools)}.")
        return pools if asked is None else (asked,)

    def _known(self) -> dict[str, EngineInfo]:
        pools = self._admission.pools
        return {name: info for name in self._allowed_pools() if (info := pools[name].info)}

    def _able_pools(self, request: EngineRequest) -> tuple[str, ...]:
        """The pools that can run the request. One that has never run is taken to be able."""
        needs, length, known = request.needs, request.length, self._known()
        unable = {
            name
            for name, info in known.items()
            if not needs <= info.capabilities or length > info.context_length
        }
        if able := tuple(name for name in self._allowed_pools() if name not in unable):
            return able
        if isinstance(request, GenerateRequest) and request.generated:
            raise UnavailableError("The answer is not whole: no pool can go on with it exactly.")
        if lacking := min((needs - info.capabilities for info in known.values()), key=len):
            raise refusal(lacking)
        raise UnavailableError("A reload has shortened this model's context. Try again.")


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


def _salt(caller: Caller, request: EngineRequest) -> str:
    """A request's own salt narrows its tenant's. As JSON, no pair can pass for another salt."""
    own = request.cache_salt
    return json.dumps([caller.cache_salt, own]) if own else caller.cache_salt
