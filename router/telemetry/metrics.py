"""One router's counters and histograms, and what the aggregator has of them."""

from bisect import bisect_left

from cluster.control.metric_definitions import Metric
from cluster.control.metrics_aggregator import Ack, MetricsUpdate, Samples, Series, Snapshot


class MetricsRegistry:
    """Plain lists that only the event loop touches, so counting takes no lock."""

    def __init__(self) -> None:
        self._cells: dict[Series, list[float]] = {}
        self._posted: dict[Series, tuple[float, ...]] | None = None  # None: it has nothing.
        self._copy = Snapshot()

    def cell(self, metric: Metric, *labels: str) -> list[float]:
        series = (metric.name, *labels)
        if series not in self._cells:
            self._cells[series] = [0] * (len(metric.buckets) + 2 if metric.buckets else 1)
        return self._cells[series]

    def add(self, metric: Metric, amount: float, *labels: str) -> None:
        self.cell(metric, *labels)[0] += amount

    def observe(self, metric: Metric, value: float, *labels: str) -> None:
        cell = self.cell(metric, *labels)
        cell[bisect_left(metric.buckets, value)] += 1
        cell[-1] += value

    def samples(self) -> Samples:
        return {series: tuple(cell) for series, cell in self._cells.items()}

    def update(self, router: str, gauges: Samples) -> MetricsUpdate:
        counts, posted = self.samples(), self._posted
        if posted is None:
            return MetricsUpdate(router, counts, gauges, self._copy.number, self._copy)
        changed = {series: now for series, now in counts.items() if posted.get(series) != now}
        return MetricsUpdate(router, changed, gauges, self._copy.number, None)

    def settle(self, update: MetricsUpdate, ack: Ack) -> None:
        if not ack.taken:
            self._posted = None
        elif update.backup is not None:
            self._posted = dict(update.counts)
        elif self._posted is not None:
            self._posted.update(update.counts)
        if ack.snapshot:
            self.keep(ack.snapshot)

    def keep(self, snapshot: Snapshot) -> None:
        if snapshot.number > self._copy.number:
            self._copy = snapshot
