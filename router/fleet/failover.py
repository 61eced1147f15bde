"""A model's fleet as one engine, whose streams outlive the replicas that they run on."""

import json
import logging
import math
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from cluster.errors import RequestError, UnavailableError
from cluster.protocol.capability import refusal
from cluster.protocol.engine import (
    Adapter,
    EngineInfo,
    EngineRequest,
    GenerateRequest,
    PoolingOutput,
    TokenBatch,
)
from router.context.request import RequestContext
from router.context.usage import UsageEvent
from router.fleet.admission import Admission, Assignment, QueuedRequest
from router.fleet.attempt import Started, attempt
from router.fleet.fair_queue import Lane
from router.fleet.handover import Handover
from router.fleet.kv_source import best_source
from router.fleet.pausing import TrackedSequence
from router.fleet.prefill import prefill
from router.fleet.routing import Routing
from router.telemetry.request_metrics import RequestMetrics
from router.tenants.caller import Caller
from router.tenants.sequence_caps import SequenceCaps

logger = logging.getLogger(__name__)

# A request that kills each replica that it meets must not be shown to all of them.
MAX_RETRIES = 2


@dataclass(frozen=True, slots=True)
class Admitted:
    """The request has left the queue for a replica. It comes once, and first."""


Event = Admitted | Started | TokenBatch | PoolingOutput
Cause = Literal["new", "moved", "paused"]  # Why a sequence needs a slot.


class Failover:
    """The engine of one API request."""

    def __init__(
        self,
        admission: Admission,
        context: RequestContext,
        *,
        by_prefix: bool = False,
        adapter: Adapter | None = None,
        min_prefill_tokens: int = 1,
        metrics: RequestMetrics | None = None,
        caps: SequenceCaps | None = None,
        seeded: bool = False,
    ) -> None:
        self._admission = admission
        self._context = context
        self._caller = context.caller
        self._by_prefix = by_prefix
        self._adapter = adapter
        self._min_prefill_tokens = min_prefill_tokens
        self._metrics = metrics
        self._caps = caps
        self._seeded = seeded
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
        pausing, held = self._admission.pausing, ExitStack()
        queued, handover, failures = None, None, 0
        try:
            await self._await_permit(held)
            sequence = held.enter_context(pausing.tracking(self._caller, request, self._seeded))
            queued = await self._acquire(sequence, affinity_key, "new")
            self._begun = True
            yield Admitted()
            source, most_cached = await self._prefill(request, queued)
            while True:
                assert queued.assignment
                sent, generated = self._sourced(request, queued.assignment, source), list[int]()
                successor = partial(self._successor, request, generated, affinity_key)
                handover = Handover(self._admission, queued.assignment, sequence, successor)
                self._context.running += 1
                try:
                    async with aclosing(self._attempt(sent, sequence, handover)) as events:
                        async for event in events:
                            if isinstance(event, TokenBatch):
                                generated += event.ids
                                if event.cached_tokens > most_cached:
                                    event = replace(event, cached_tokens=int(most_cached))
                            elif isinstance(event, Started):
                                pausing.note_start(sequence)
                            yield event
                    return
                except UnavailableError as error:
                    paused = pausing.note_break(sequence)
                    failures += not (paused or handover.reserved)
                    self._note_break(error, handover, failures, paused)
                finally:
                    self._context.running -= 1
                self._admission.release(queued)
                request = sequence.request = _resumed(request, generated)
                source = handover.source if handover.reserved else None
                queued = sequence.queued = handover.reserved or await self._acquire(
                    sequence, affinity_key, "paused" if paused else "moved"
                )
        finally:
            held.close()
            if queued:
                self._admission.release(queued)
            if handover and handover.reserved:
                self._admission.release(handover.reserved)

    async def _await_permit(self, held: ExitStack) -> None:
        caller, admission = self._caller, self._admission
        if not (self._caps and caller.limits.max_sequences):
            return
        permit = self._caps.request(caller.key.tenant, caller.limits.max_sequences, caller.priority)
        held.callback(self._caps.release, permit)
        if not permit.granted.is_set():
            timeout_s = admission.limits.queue_timeout_s
            with self._context.queueing(to_run=False):
                await self._caps.wait(permit, admission.max_queue, timeout_s, lambda: self._begun)

    async def _acquire(
        self, sequence: TrackedSequence, affinity_key: int, cause: Cause
    ) -> QueuedRequest:
        """A pool that wakes for the first time may turn out unable, and is then passed over."""
        while True:
            queued = sequence.queued = self._queued(sequence.request, affinity_key, cause)
            with self._context.queueing(to_run=True):
                assignment = await self._admission.acquire(queued)
            with ExitStack() as unless_able:
                unless_able.callback(self._admission.release, queued)
                if assignment.pool in self._able_pools(sequence.request):
                    unless_able.pop_all()
                    return queued

    def _queued(self, request: EngineRequest, affinity_key: int, cause: Cause) -> QueuedRequest:
        # A lost replica is not the tenant's doing, so a resumed stream goes first, at no cost.
        # A paused one keeps its priority, or it would take back the slot that it gave up.
        priority = math.inf if cause == "moved" else self._caller.priority
        return QueuedRequest(
            self._lane(self._able_pools(request), priority),
            lambda: self._able_pools(request),
            Routing.of(request, affinity_key),
            request.prompt_tokens / self._caller.key.weight if cause == "new" else 0,
            lambda: self._begun,
            paused=cause == "paused",
        )

    def _successor(
        self, request: EngineRequest, generated: list[int], affinity_key: int
    ) -> QueuedRequest:
        # It may have a token by the time that it stops, and the next pool must take that too.
        return self._queued(_resumed(request, generated or [0]), affinity_key, "moved")

    async def _prefill(
        self, request: EngineRequest, queued: QueuedRequest
    ) -> tuple[str | None, float]:
        """Where its prompt has been read, and how much of it was cached before that."""
        if not isinstance(request, GenerateRequest):
            return None, math.inf
        least_tokens, trace = self._min_prefill_tokens, self._context.trace
        done = await prefill(self._admission, queued, request, least_tokens, trace)
        if done and self._metrics:
            self._metrics.prefilled(done.outcome)
        return (done.source, done.cached_tokens) if done and done.source else (None, math.inf)

    def _sourced(
        self, request: EngineRequest, assignment: Assignment, source: str | None
    ) -> EngineRequest:
        if not (isinstance(request, GenerateRequest) and request.keep_prefix):
            return request
        if source is None and self._by_prefix:
            source = best_source(self._admission, assignment)
        return replace(request, kv_source=source) if source else request

    def _attempt(
        self, request: EngineRequest, sequence: TrackedSequence, handover: Handover
    ) -> AsyncGenerator[Event, None]:
        assert sequence.assignment
        return attempt(
            self._admission,
            sequence.assignment,
            request,
            self._context.trace,
            pinned=self._by_prefix,
            on_message=handover.consider,
            is_paused=lambda: sequence.interrupted_at is not None,
        )

    def _note_break(
        self, error: UnavailableError, handover: Handover, failures: int, paused: bool
    ) -> None:
        if paused:
            if self._metrics:
                self._metrics.paused()
            return
        if self._metrics:
            (self._metrics.handed_over if handover.reserved else self._metrics.failed_over)()
        if not handover.reserved:
            logger.warning("A stream broke: %s", error)
        if failures > MAX_RETRIES:
            raise UnavailableError(f"The answer is not whole: {failures} replicas failed. {error}")

    def _lane(self, pools: tuple[str, ...], priority: float) -> Lane:
        return Lane(self._caller.key.tenant, priority, pools)

    def _allowed_pools(self) -> tuple[str, ...]:
        pools, asked = tuple(self._admission.decoding_pools), self._caller.pool
        if asked in self._admission.pools and asked not in pools:
            raise RequestError(
                f"The pool {asked!r} only reads prompts. Ask for: {', '.join(pools)}."
            )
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


def _resumed(request: EngineRequest, generated: list[int]) -> EngineRequest:
    if not (generated and isinstance(request, GenerateRequest)):
        return request
    return replace(request, generated=(*request.generated, *generated), prompt_logprobs=None)


def _salt(caller: Caller, request: EngineRequest) -> str:
    """A request's own salt narrows its tenant's. As JSON, no pair can pass for another salt."""
    own = request.cache_salt
    return json.dumps([caller.cache_salt, own]) if own else caller.cache_salt
