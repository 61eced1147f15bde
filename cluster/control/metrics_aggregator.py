"""The cluster's counters, which only ever rise. The coordinator holds them.

Routers and replicas report running totals, so a report that is lost or comes twice does no harm.
Each router also keeps a copy of the last reading, from which a new coordinator goes on.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import add

from cluster.control import metric_definitions
from cluster.control.peer_sync import ABSENT_AFTER_S, PoolId
from cluster.protocol.engine import Load
from cluster.protocol.kv_cache import CacheStats

# By then a silent router is gone for good, and its totals join those of all the others that are.
RETIRE_AFTER_S = 3600.0
KV_USAGE_LASTS_S = 10.0

Series = tuple[str, ...]  # A metric's name, and then the values of its labels.
# One number for a counter or a gauge. For a histogram, one for each bucket and then their sum.
Samples = Mapping[Series, tuple[float, ...]]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The aggregator's counters, as they were when it was read."""

    number: int = 0
    routers: Mapping[str, Samples] = field(default_factory=dict)  # And replicas.
    retired: Samples = field(default_factory=dict)

    def totals(self) -> Samples:
        return _combined(add, [self.retired, *self.routers.values()])


@dataclass(frozen=True, slots=True)
class MetricsUpdate:
    """What one router has counted."""

    router: str
    counts: Samples  # Only those that have changed, unless it brings a backup.
    gauges: Samples
    snapshot: int  # The latest of which the router has a copy.
    backup: Snapshot | None  # That copy, for an aggregator that may not know this router.


@dataclass(frozen=True, slots=True)
class Ack:
    taken: bool  # If not, the aggregator is a new one, and needs all the counts.
    snapshot: Snapshot | None = None  # If there is a later one than the router has.


@dataclass(frozen=True, slots=True)
class ClusterMetrics:
    snapshot: Snapshot
    gauges: Samples  # Summed over the routers and replicas that are present.
    kv_usage: Mapping[str, float]  # By replica. An idle one says nothing.
    caches: Mapping[str, CacheStats] = field(default_factory=dict)  # By replica.


@dataclass(slots=True)
class _RouterMetrics:
    counts: Samples
    seen: float
    gauges: Samples = field(default_factory=dict)
    heard: float | None = None  # None for a router that is known only from a backup.
    cache: CacheStats | None = None  # Of a replica.
    awaited: bool = True  # Whether a scrape waits for its next post. None waits for a replica.


class MetricsAggregator:
    def __init__(self, now: float) -> None:
        self._opened = now
        self._snapshot = Snapshot()
        self._routers: dict[str, _RouterMetrics] = {}
        self._asked: dict[str, float] = {}  # Routers that have been asked for all their counts.
        self._kv_usage: dict[str, tuple[float, float]] = {}

    def post(self, update: MetricsUpdate, now: float) -> Ack:
        if update.backup is not None:
            self._restore(update.backup, now)
            self._asked.pop(update.router, None)
            entry = self._routers.setdefault(update.router, _RouterMetrics({}, now))
        elif (known := self._routers.get(update.router)) and known.heard is not None:
            entry = known
        else:
            self._asked[update.router] = now
            return Ack(taken=False)
        if update.counts:
            # Updates may overtake each other, and the later one has the larger figures.
            entry.counts = _combined(max, [entry.counts, update.counts])
        entry.gauges, entry.seen, entry.heard = update.gauges, now, now
        return Ack(True, self._snapshot if self._snapshot.number > update.snapshot else None)

    def note_load(self, pool: PoolId, replica: str, load: Load, now: float) -> None:
        """A replica's totals are kept as a router's are, so they outlast it."""
        counts: Samples = {
            (metric_definitions.PREEMPTIONS.name, *pool): (load.preemptions,),
            (metric_definitions.DRAFT_TOKENS.name, *pool): (load.draft_tokens,),
            (metric_definitions.ACCEPTED_DRAFT_TOKENS.name, *pool): (load.accepted_draft_tokens,),
            **{
                (metric_definitions.KV_LOADED_TOKENS.name, *pool, source): (tokens,)
                for source, tokens in load.cache.loaded_tokens.items()
            },
            **{
                (metric_definitions.KV_FAULTS.name, *pool, kind): (count,)
                for kind, count in load.cache.faults.items()
            },
        }
        known = self._routers.get(replica, _RouterMetrics({}, now))
        gauges: Samples = {(metric_definitions.ENGINE_WAITING.name, *pool): (load.waiting,)}
        merged = _combined(max, [known.counts, counts])
        self._routers[replica] = _RouterMetrics(merged, now, gauges, now, load.cache, awaited=False)
        self._kv_usage[replica] = load.kv_usage, now + KV_USAGE_LASTS_S

    def is_current(self, since: float, now: float) -> bool:
        """Whether it has all that the living routers had counted at the time `since`."""
        routers = (entry for entry in self._routers.values() if entry.awaited)
        awaited = [
            self._opened,  # A new aggregator gives every router the time to show itself.
            *self._asked.values(),
            *(b.heard for b in routers if b.heard is not None and b.heard < since),
        ]
        return now - max(awaited) >= ABSENT_AFTER_S

    def read(self, now: float) -> ClusterMetrics:
        gone = [
            router for router, entry in self._routers.items() if now - entry.seen > RETIRE_AFTER_S
        ]
        retired = _combined(
            add, [self._snapshot.retired, *(self._routers.pop(r).counts for r in gone)]
        )
        routers = {router: entry.counts for router, entry in self._routers.items()}
        self._snapshot = Snapshot(self._snapshot.number + 1, routers, retired)
        present = (entry for entry in self._routers.values() if now - entry.seen < ABSENT_AFTER_S)
        self._kv_usage = {r: said for r, said in self._kv_usage.items() if said[1] > now}
        return ClusterMetrics(
            self._snapshot,
            _combined(add, [entry.gauges for entry in present]),
            {replica: usage for replica, (usage, _) in self._kv_usage.items()},
            {name: entry.cache for name, entry in self._routers.items() if entry.cache},
        )

    def _restore(self, backup: Snapshot, now: float) -> None:
        if backup.number > self._snapshot.number:
            heard = {
                router: entry for router, entry in self._routers.items() if entry.heard is not None
            }
            self._snapshot = backup
            self._routers = {
                r: _RouterMetrics(counts, now) for r, counts in backup.routers.items()
            } | heard


def _combined(combine: Callable[[float, float], float], parts: Iterable[Samples]) -> Samples:
    rest = iter(parts)
    whole = dict(next(rest, {}))
    for part in rest:
        for series, values in part.items():
            earlier = whole.get(series)
            whole[series] = tuple(map(combine, earlier, values)) if earlier else values
    return whole
