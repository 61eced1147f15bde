"""The queue in front of one model, which hands out seats on its pools."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cluster.config.schema import Limits
from cluster.errors import OverloadedError, TokenyardError, UnavailableError
from cluster.protocol.engine import Request, TokenBatch
from router.fleet.balancer import Lease, PoolBalancer
from router.fleet.fair_queue import FairQueue, Lane
from router.fleet.kv_budget import KvNeed
from router.telemetry.record import current_record

_RECHECK_S = 0.25
LEAST_DEFAULT_QUEUE = 256
# How long a request whose turn has come waits for KV tokens, which other routers may keep taking.
KV_PATIENCE_S = 10.0


@dataclass(frozen=True, slots=True)
class SlotLease:
    pool: str
    lease: Lease


@dataclass(eq=False, slots=True)
class QueuedRequest:
    lane: Lane
    weight: float
    request: Request
    # Whether the answer has begun. If so, neither a full queue nor a long one may refuse it.
    begun: Callable[[], bool]
    cost: int  # The tokens that its tenant is charged when it gets a seat.
    need: KvNeed | None = None
    first_turn_at: float = math.inf
    outcome: SlotLease | TokenyardError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, outcome: SlotLease | TokenyardError) -> None:
        self.outcome = outcome
        self.settled.set()


class Admission:
    def __init__(self, model: str, pools: Mapping[str, PoolBalancer], limits: Limits) -> None:
        self.pools = pools  # In order of preference.
        self.limits = limits
        self._model = model
        self._queue: FairQueue[QueuedRequest] = FairQueue()
        # By the pools that a running sequence wanted, down to the one that it got.
        self._running: Counter[tuple[str, ...]] = Counter()
        self._kv_bound: set[str] = (
            set()
        )  # Pools with a free slot, but no room for the next request.
        for balancer in pools.values():
            balancer.pool.watch(self._pools_changed)

    @property
    def running(self) -> int:
        return sum(map(self.running_on, self.pools))

    def running_on(self, pool: str) -> int:
        admitted = sum(count for pools, count in self._running.items() if pools[-1] == pool)
        return admitted - self.pools[pool].stranded

    @property
    def waiting(self) -> int:
        return len(self._queue) + sum(balancer.stranded for balancer in self.pools.values())

    @property
    def max_queue(self) -> int:
        if self.limits.max_queue is not None:
            return self.limits.max_queue
        # A pool that sleeps or restarts counts as the one replica that it will have.
        slots = sum(
            sum(r.slots for r in balancer.serving)
            or (balancer.info.max_sequences if balancer.info else 0)
            for balancer in self.pools.values()
        )
        return max(LEAST_DEFAULT_QUEUE, slots)

    def demand(self) -> Counter[str]:
        """The slots that sequences take on each pool, or would if it had room."""
        wishes = [*self._running.items(), *((lane.pools, n) for lane, n in self._queue.lanes())]
        demand: Counter[str] = Counter()
        for pools, count in wishes:
            demand.update(dict.fromkeys(pools, count))
        for pool in self._kv_bound:
            demand[pool] = math.ceil(demand[pool] * self.pools[pool].slots_per_sequence)
        return demand

    def charge(self, queued: QueuedRequest, tokens: int) -> None:
        self._queue.charge(queued.lane.tenant, tokens / queued.weight)

    @asynccontextmanager
    async def slot_lease(self, queued: QueuedRequest) -> AsyncIterator[SlotLease]:
        try:
            self._queue.push(queued.lane, queued)
            self.dispatch()
            self._shed()
            with current_record().queueing(to_run=bool(queued.request.prompt)):
                granted = await self._wait(queued)
            yield granted
        finally:
            self._queue.discard(queued.lane, queued)
            if isinstance(slot_lease := queued.outcome, SlotLease):
                self.pools[slot_lease.pool].release(slot_lease.lease)
                self._running[_down_to(slot_lease.pool, queued)] -= 1
            self.dispatch()  # Also if it only waited, as it may have kept a pool closed.

    def hear(self, slot_lease: SlotLease, batch: TokenBatch) -> None:
        self.pools[slot_lease.pool].hear(slot_lease.lease, batch)
        if slot_lease.pool in self._kv_bound:
            self.dispatch()

    def dispatch(self) -> None:
        self._kv_bound.clear()
        while self._queue:
            # While a request waits for KV tokens its pool is closed, or small ones would starve it.
            open_pools = [
                name
                for name, balancer in self.pools.items()
                if name not in self._kv_bound and balancer.has_room()
            ]
            queued = self._queue.peek(open_pools)
            if queued is None:
                return
            pool = next(name for name in queued.lane.pools if name in open_pools)
            if (lease := self._take(pool, queued)) is None:
                self._kv_bound.add(pool)
                continue
            self._queue.pop(open_pools)
            queued.settle(SlotLease(pool, lease))
            self._running[_down_to(pool, queued)] += 1
            self._wake(_down_to(pool, queued))
            self.charge(queued, queued.cost)

    def _take(self, pool: str, queued: QueuedRequest) -> Lease | None:
        now = time.monotonic()
        queued.first_turn_at = min(queued.first_turn_at, now)
        queued.need = queued.need or KvNeed.of(queued.request)
        patience = min(KV_PATIENCE_S, self.limits.queue_timeout_s / 2)
        return self.pools[pool].take(
            queued.request,
            queued.need,
            # A turn that was won against another tenant is not spent in a replica's queue.
            may_wait=all(lane.tenant == queued.lane.tenant for lane, _ in self._queue.lanes()),
            overdue=now - queued.first_turn_at >= patience,
        )

    def _pools_changed(self) -> None:
        for balancer in self.pools.values():
            balancer.refresh()
        self.dispatch()

    def _wake(self, pools: tuple[str, ...]) -> None:
        for name in pools:
            if not self.pools[name].serving:
                self.pools[name].pool.wake()

    def _shed(self) -> None:
        if not self._queue or len(self._queue) <= self.max_queue:
            return
        if queued := next((t for t in self._queue.least_deserving() if not t.begun()), None):
            self._wake(queued.lane.pools)
            self._queue.discard(queued.lane, queued)
            queued.settle(OverloadedError(f"The queue for {self._model} is full. Try again."))

    async def _wait(self, queued: QueuedRequest) -> SlotLease:
        pools = [self.pools[name] for name in queued.lane.pools]
        # The wait for a replica to start and the wait for a turn each have their own deadline.
        last_serving = last_absent = time.monotonic()
        while queued.outcome is None:
            self._wake(queued.lane.pools)
            now = time.monotonic()
            if any(balancer.serving for balancer in pools):
                last_serving = now
            else:
                last_absent = now
            if all(balancer.failure for balancer in pools):
                raise UnavailableError(f"{self._model} failed to load. {pools[0].failure}")
            if now - last_serving >= (limit := self.limits.wake_timeout_s):
                raise UnavailableError(f"No replica of {self._model} was ready in {limit:g} s.")
            if now - last_absent >= (limit := self.limits.queue_timeout_s) and not queued.begun():
                lack = "room in its KV cache" if self._kv_bound else "free slot"
                raise OverloadedError(f"{self._model} had no {lack} in {limit:g} s. Try again.")
            try:
                # Not `wait_for`: on Python 3.11 it loses a cancellation that comes with the seat.
                async with asyncio.timeout(_RECHECK_S):
                    await queued.settled.wait()
            except TimeoutError:
                self.dispatch()  # A shunned replica may be back.
        if isinstance(queued.outcome, TokenyardError):
            raise queued.outcome
        return queued.outcome


def _down_to(pool: str, queued: QueuedRequest) -> tuple[str, ...]:
    return queued.lane.pools[: queued.lane.pools.index(pool) + 1]
