"""The bytes of a router's memory that its requests hold."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable

from cluster.errors import OverloadedError

# Bytes for each byte of text: in the body, parsed, quoted, rendered, and as ids.
TEXT_FACTOR = 8
SMALL_SHARE = 256  # A request is small if so many would fit in the whole limit.

MEMORY_FULL = (
    "This router's memory is taken by other requests (limits.max_request_memory_bytes). "
    "Try again shortly."
)


class Budget:
    """Bytes that are granted in the order in which they were asked for."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.capacity = capacity
        self.used = 0
        self.waiting: deque[tuple[int, Counter[Budget], asyncio.Future[None]]] = deque()

    def has_room(self, size: int) -> bool:
        """What is larger than the whole budget has room alone."""
        return not self.used or self.used + size <= self.capacity()

    def take(self, size: int, held: Counter["Budget"]) -> None:
        self.used += size
        held[self] += size

    async def wait_for(self, size: int, held: Counter["Budget"]) -> None:
        waiter = size, held, asyncio.get_running_loop().create_future()
        self.waiting.append(waiter)
        try:
            self.give_back(0)
            await waiter[2]
        finally:
            if waiter[2].cancelled():
                self.waiting = deque(each for each in self.waiting if each is not waiter)
                self.give_back(0)

    def give_back(self, size: int) -> None:
        self.used -= size
        while self.waiting:
            wanted, held, granted = self.waiting[0]
            if granted.cancelled() or not self.has_room(wanted):
                break
            self.waiting.popleft()
            self.take(wanted, held)
            granted.set_result(None)


class MemoryLease:
    """What one request holds."""

    def __init__(self, reserve: Budget, common: Budget) -> None:
        self._reserve, self._common = reserve, common
        self._held: Counter[Budget] = Counter()
        self._holders = 1

    async def wait_for(self, size: int) -> None:
        budgets = self._open_to(size)
        for budget in budgets:
            if not budget.waiting and budget.has_room(size):
                return budget.take(size, self._held)
        return await budgets[0].wait_for(size, self._held)

    def add(self, size: int) -> None:
        """For what the body did not show. Holders do not wait, or they could deadlock."""
        for budget in self._open_to(size):
            if budget.has_room(size) or budget.used == self._held[budget]:
                return budget.take(size, self._held)
        raise OverloadedError(MEMORY_FULL)

    def keep_for(self, work: asyncio.Task[None]) -> None:
        self._holders += 1
        work.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            for budget, size in self._held.items():
                budget.give_back(size)

    def _open_to(self, size: int) -> tuple[Budget, ...]:
        small = (self._held.total() + size) * SMALL_SHARE <= 4 * self._reserve.capacity()
        return (self._reserve, self._common) if small else (self._common,)
