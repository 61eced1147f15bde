"""Which tenants use a pool's slots and which wait for one, as routers tell each other."""

from typing import NamedTuple


class Holder(NamedTuple):
    """The sequences that one router runs for one tenant on one replica."""

    router: str
    tenant: str
    weight: float
    replica: str
    running: int
    pausable_priority: int | None  # The lowest of those that can be paused, if any can.


class Waiter(NamedTuple):
    """One router's sequences of one tenant and priority that wait in one place."""

    router: str
    tenant: str
    weight: float
    priority: int
    replica: str | None  # In whose own queue they are. None is the router's queue.
    sequences: int
    overdue: float  # The longest wait, over the wait after which it may take a slot.


class SlotUse(NamedTuple):
    holders: tuple[Holder, ...] = ()
    waiters: tuple[Waiter, ...] = ()
