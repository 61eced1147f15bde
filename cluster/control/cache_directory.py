"""Which blocks each replica has cached. Replicas tell the coordinator, and it tells the routers."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter

from cluster.control.peer_sync import PoolId
from cluster.protocol.kv_cache import Tier

MOST_BLOCKS = 32_768  # Of one replica: two million tokens, in 3 MB.
FORGOTTEN_AFTER_S = 65.0  # An idle replica reports every 30.
_UPDATES_KEPT = 8


@dataclass(frozen=True, slots=True)
class CacheUpdate:
    serial: int
    base: int  # The serial that the changes apply to. From 0, they are all the blocks.
    changes: Mapping[int, Tier | None]


class CacheIndex:
    """One replica's blocks, or a copy of them. Only changes travel, unless a copy is far behind."""

    def __init__(self) -> None:
        self.serial = 0
        self.blocks: dict[int, Tier] = {}
        self._updates: deque[CacheUpdate] = deque(maxlen=_UPDATES_KEPT)

    def replace(self, blocks: Mapping[int, Tier]) -> None:
        if len(blocks) > MOST_BLOCKS:
            blocks = dict(sorted(blocks.items(), key=itemgetter(1))[:MOST_BLOCKS])
        changes: dict[int, Tier | None] = dict.fromkeys(self.blocks.keys() - blocks.keys())
        changes |= {key: tier for key, tier in blocks.items() if self.blocks.get(key) != tier}
        if changes or not self.serial:
            self.apply(CacheUpdate(self.serial + 1, self.serial, changes))

    def apply(self, update: CacheUpdate) -> None:
        """One that does not follow on is ignored, and `serial` then asks for one that does."""
        if update.serial <= self.serial or update.base not in (0, self.serial):
            return
        if update.base:
            self._updates.append(update)
        else:
            self.blocks.clear()
            self._updates.clear()
        for key, tier in update.changes.items():
            if tier is None:
                self.blocks.pop(key, None)
            else:
                self.blocks[key] = tier
        self.serial = update.serial

    def since(self, serial: int) -> CacheUpdate | None:
        if serial >= self.serial:
            return None
        later = [update for update in self._updates if update.base >= serial]
        if not later or later[0].base != serial:
            return CacheUpdate(self.serial, 0, dict(self.blocks))
        changes = {key: tier for update in later for key, tier in update.changes.items()}
        return CacheUpdate(self.serial, serial, changes)


@dataclass(frozen=True, slots=True)
class CacheOwner:
    pool: PoolId
    replica: str
    address: str
    kv_format: str


@dataclass(slots=True)
class _Listing:
    owner: CacheOwner
    heard: float = 0.0
    index: CacheIndex = field(default_factory=CacheIndex)


class CacheDirectory:
    """Holds nothing that the next round of reports does not bring back."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing] = {}

    def report(self, owner: CacheOwner, update: CacheUpdate | None, now: float) -> int:
        """Returns the serial from which the replica's next update must start."""
        listing = self._listings.pop(owner.replica, None) or _Listing(owner)
        listing.heard, self._listings[owner.replica] = now, listing
        while now - (oldest := next(iter(self._listings.values()))).heard > FORGOTTEN_AFTER_S:
            del self._listings[oldest.owner.replica]
        if update:
            listing.index.apply(update)
        return listing.index.serial

    def withdraw(self, replica: str) -> None:
        self._listings.pop(replica, None)

    def updates(self, serials: Mapping[str, int]) -> dict[str, CacheUpdate]:
        """For a router that has these replicas' blocks up to these serials."""
        return {
            replica: update
            for replica, serial in serials.items()
            if replica in self._listings and (update := self._listings[replica].index.since(serial))
        }

    def peers(self, owner: CacheOwner) -> list[str]:
        """The addresses of its pool's other replicas whose caches it can use, the fullest first."""
        others = [
            listing
            for replica, listing in self._listings.items()
            if replica != owner.replica
            and (listing.owner.pool, listing.owner.kv_format) == (owner.pool, owner.kv_format)
        ]
        others.sort(key=lambda listing: -len(listing.index.blocks))
        return [listing.owner.address for listing in others]
