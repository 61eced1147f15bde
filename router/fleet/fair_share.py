"""Whether a tenant that waits takes a slot from another, and from which.

A tenant's share is its weight's part of a pool's slots, among the tenants that run or wait there.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from cluster.control.slot_use import Holder, Waiter

_ROUNDING = 1e-9


def choose(
    slots: Mapping[str, int], holders: Sequence[Holder], waiters: Sequence[Waiter]
) -> tuple[Waiter, Holder] | None:
    """`slots` is by replica. Routers that know the same choose the same, so only one acts."""
    holders = [holder for holder in holders if holder.replica in slots]
    shares = _Shares(sum(slots.values()), holders, waiters)
    used: Counter[str] = Counter()
    for holder in holders:
        used[holder.replica] += holder.running
    # On a replica with a free slot, a sequence that has no token yet is only reading its prompt.
    givers = [h for h in holders if used[h.replica] >= slots[h.replica] and shares.is_above(h)]
    givers.sort(
        key=lambda h: (
            -shares.load(h.tenant),
            h.pausable_priority or 0,
            h.router,
            h.tenant,
            h.replica,
        )
    )
    top = max((waiter.priority for waiter in waiters if waiter.replica is None), default=0)
    takers = [w for w in waiters if w.overdue >= 1 and (w.replica or w.priority == top)]
    # One that is on a replica already is next, or more would be sent than slots are freed.
    takers.sort(
        key=lambda w: (
            not w.replica,
            shares.load(w.tenant),
            -w.overdue,
            w.router,
            w.tenant,
            w.replica,
        )
    )
    for waiter in takers:
        for holder in givers:
            if _can_give(holder, waiter) and shares.entitles(waiter, holder):
                return waiter, holder
    return None


def _can_give(holder: Holder, waiter: Waiter) -> bool:
    return (
        holder.tenant != waiter.tenant
        and waiter.replica in (None, holder.replica)
        and holder.pausable_priority is not None
        and holder.pausable_priority <= waiter.priority
    )


class _Shares:
    def __init__(self, slots: int, holders: Sequence[Holder], waiters: Sequence[Waiter]) -> None:
        self._weights: dict[str, float] = {}
        self._running: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()  # To a replica, where they have yet to start.
        everyone: list[Holder | Waiter] = [*holders, *waiters]
        for each in everyone:
            self._weights[each.tenant] = max(each.weight, self._weights.get(each.tenant, 0.0))
        for holder in holders:
            self._running[holder.tenant] += holder.running
        for waiter in waiters:
            self._sent[waiter.tenant] += waiter.sequences if waiter.replica else 0
        self._per_weight = slots / (sum(self._weights.values()) or 1)

    def load(self, tenant: str) -> float:
        return self._running[tenant] / self._weights[tenant]

    def is_above(self, holder: Holder) -> bool:
        return self._running[holder.tenant] > self._share(holder.tenant) + _ROUNDING

    def entitles(self, waiter: Waiter, holder: Holder) -> bool:
        held = self._running[waiter.tenant] + (0 if waiter.replica else self._sent[waiter.tenant])
        # It stays within its share, so no one can take this slot back.
        if held + 1 <= self._share(waiter.tenant) + _ROUNDING:
            return True
        # A share of under one slot is had by taking turns, and a lighter tenant's come later.
        return not held and waiter.overdue >= self._weights[holder.tenant] / waiter.weight

    def _share(self, tenant: str) -> float:
        return self._weights[tenant] * self._per_weight
