"""Whose turn it is: by priority, then the tenant that has been served the fewest tokens."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Lane:
    """Items of one lane keep their order of arrival."""

    tenant: str
    priority: float
    pools: tuple[str, ...]  # Where its items can run.


class FairQueue(Generic[Item]):
    """Start-time fair queueing, with tokens over weight as the measure of service."""

    def __init__(self) -> None:
        self._lanes: dict[Lane, OrderedDict[Item, int]] = {}
        self._served: dict[str, float] = {}
        self._clock = 0.0
        self._arrivals = 0

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def lanes(self) -> Iterator[tuple[Lane, int]]:
        return ((lane, len(items)) for lane, items in self._lanes.items())

    def push(self, lane: Lane, item: Item, *, first: bool = False) -> None:
        """With `first`, it goes before the items of its lane, as one that arrived before them."""
        if all(other.tenant != lane.tenant for other in self._lanes):
            # Time spent idle earns no credit.
            self._served[lane.tenant] = max(self._served.get(lane.tenant, 0.0), self._clock)
        self._arrivals += 1
        self._lanes.setdefault(lane, OrderedDict())[item] = self._arrivals * (-1 if first else 1)
        self._lanes[lane].move_to_end(item, last=not first)

    def discard(self, lane: Lane, item: Item) -> None:
        if lane in self._lanes:
            self._lanes[lane].pop(item, None)
            if not self._lanes[lane]:
                del self._lanes[lane]

    def peek(self, open_pools: Collection[str]) -> Item | None:
        """What `pop` would give."""
        lane = self._next_lane(open_pools)
        return next(iter(self._lanes[lane])) if lane else None

    def pop(self, open_pools: Collection[str]) -> Item | None:
        """The next item that one of these pools can run."""
        if (lane := self._next_lane(open_pools)) is None:
            return None
        self._clock = max(self._clock, self._served[lane.tenant])
        item = next(iter(self._lanes[lane]))
        self.discard(lane, item)
        return item

    def charge(self, tenant: str, service: float) -> None:
        self._served[tenant] = self._served.get(tenant, self._clock) + service

    def forget_idle(self, running: Collection[str]) -> None:
        """An idle tenant that is not ahead of the clock is as one that was never seen."""
        busy = {*running, *(lane.tenant for lane in self._lanes)}
        self._served = {
            tenant: served
            for tenant, served in self._served.items()
            if tenant in busy or served > self._clock
        }

    def in_order_of_arrival(self) -> list[Item]:
        arrivals = {item: at for items in self._lanes.values() for item, at in items.items()}
        return sorted(arrivals, key=arrivals.__getitem__)

    def least_deserving(self) -> Iterator[Item]:
        """The order in which a full queue gives items up, so that a flood refuses itself."""
        waiting: Counter[str] = Counter()
        for lane, size in self.lanes():
            waiting[lane.tenant] += size

        def desert(lane: Lane) -> tuple[float, int, int]:
            newest = next(reversed(self._lanes[lane].values()))
            return lane.priority, -waiting[lane.tenant], -newest

        for lane in sorted(self._lanes, key=desert):
            yield from reversed(self._lanes[lane])

    def _next_lane(self, open_pools: Collection[str]) -> Lane | None:
        ready = (lane for lane in self._lanes if any(pool in open_pools for pool in lane.pools))
        return min(ready, key=self._rank, default=None)

    def _rank(self, lane: Lane) -> tuple[float, float, int]:
        return -lane.priority, self._served[lane.tenant], next(iter(self._lanes[lane].values()))
