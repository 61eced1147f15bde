"""The queue in front of one model, which hands out seats on its pools."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cluster.config import Limits
from cluster.contract import Request
from cluster.errors import OverloadedError, TokenyardError, UnavailableError
from router.fleet.fair_queue import FairQueue, Lane
from router.fleet.seats import Seats
from router.telemetry.record import current_record

_RECHECK_S = 0.25


@dataclass(frozen=True, slots=True)
class Seat:
    pool: str
    replica: str


@dataclass(eq=False, slots=True)
class Ticket:
    lane: Lane
    weight: float
    request: Request
    # Whether the answer has begun. If so, neither a full queue nor a long one may refuse it.
    begun: Callable[[], bool]
    outcome: Seat | TokenyardError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, outcome: Seat | TokenyardError) -> None:
        self.outcome = outcome
        self.settled.set()


class Admission:
    def __init__(self, model: str, pools: Mapping[str, Seats], limits: Limits) -> None:
        self.pools = pools  # In order of preference.
        self.limits = limits
        self._model = model
        self._queue: FairQueue[Ticket] = FairQueue()
        # By the pools that a running sequence wanted, down to the one that it got.
        self._running: Counter[tuple[str, ...]] = Counter()
        for seats in pools.values():
            seats.pool.watch(self._pools_changed)

    @property
    def running(self) -> int:
        return self._running.total()

    def running_on(self, pool: str) -> int:
        return sum(count for pools, count in self._running.items() if pools[-1] == pool)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def demand(self) -> Counter[str]:
        """Sequences that run on each pool, or that would if it had room."""
        wishes = [*self._running.items(), *((lane.pools, n) for lane, n in self._queue.lanes())]
        demand: Counter[str] = Counter()
        for pools, count in wishes:
            demand.update(dict.fromkeys(pools, count))
        return demand

    def charge(self, ticket: Ticket, tokens: int) -> None:
        self._queue.charge(ticket.lane.tenant, tokens / ticket.weight)

    @asynccontextmanager
    async def seat(self, ticket: Ticket) -> AsyncIterator[Seat]:
        try:
            self._queue.push(ticket.lane, ticket)
            self.dispatch()
            self._shed()
            with current_record().queueing(to_run=bool(ticket.request.prompt)):
                granted = await self._wait(ticket)
            yield granted
        finally:
            self._queue.discard(ticket.lane, ticket)
            if isinstance(seat := ticket.outcome, Seat):
                self.pools[seat.pool].release(seat.replica)
                self._running[_down_to(seat.pool, ticket)] -= 1
                self.dispatch()

    def dispatch(self) -> None:
        while self._queue:
            open_pools = [name for name, seats in self.pools.items() if seats.has_room()]
            ticket = self._queue.pop(open_pools)
            if ticket is None:
                return
            pool = next(name for name in ticket.lane.pools if name in open_pools)
            # A turn that was won against another tenant is not spent in a replica's queue.
            alone = all(lane.tenant == ticket.lane.tenant for lane, _ in self._queue.lanes())
            ticket.settle(Seat(pool, self.pools[pool].take(ticket.request, may_wait=alone)))
            self._running[_down_to(pool, ticket)] += 1
            self._wake(_down_to(pool, ticket))
            self.charge(ticket, len(ticket.request.prompt))

    def _pools_changed(self) -> None:
        for seats in self.pools.values():
            seats.refresh()
        self.dispatch()

    def _wake(self, pools: tuple[str, ...]) -> None:
        for name in pools:
            if not self.pools[name].serving:
                self.pools[name].pool.wake()

    def _shed(self) -> None:
        if len(self._queue) <= self.limits.max_queue:
            return
        if ticket := next((t for t in self._queue.least_deserving() if not t.begun()), None):
            self._wake(ticket.lane.pools)
            self._queue.discard(ticket.lane, ticket)
            ticket.settle(OverloadedError(f"The queue for {self._model} is full. Try again."))

    async def _wait(self, ticket: Ticket) -> Seat:
        pools = [self.pools[name] for name in ticket.lane.pools]
        # The wait for a replica to start and the wait for a turn each have their own deadline.
        last_serving = last_absent = time.monotonic()
        while ticket.outcome is None:
            self._wake(ticket.lane.pools)
            now = time.monotonic()
            if any(seats.serving for seats in pools):
                last_serving = now
            else:
                last_absent = now
            if all(seats.failure for seats in pools):
                raise UnavailableError(f"{self._model} failed to load. {pools[0].failure}")
            if now - last_serving >= (limit := self.limits.wake_timeout_s):
                raise UnavailableError(f"No replica of {self._model} was ready in {limit:g} s.")
            if now - last_absent >= (limit := self.limits.queue_timeout_s) and not ticket.begun():
                raise OverloadedError(f"{self._model} had no free slot in {limit:g} s. Try again.")
            try:
                # Not `wait_for`: on Python 3.11 it loses a cancellation that comes with the seat.
                async with asyncio.timeout(_RECHECK_S):
                    await ticket.settled.wait()
            except TimeoutError:
                self.dispatch()  # A shunned replica may be back.
        if isinstance(ticket.outcome, TokenyardError):
            raise ticket.outcome
        return ticket.outcome


def _down_to(pool: str, ticket: Ticket) -> tuple[str, ...]:
    return ticket.lane.pools[: ticket.lane.pools.index(pool) + 1]
