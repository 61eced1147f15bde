"""One router's counters and histograms, and its side of the cluster's ledger."""

from bisect import bisect_left

from cluster.control.metric_definitions import Metric
from cluster.control.metrics_aggregator import Account, Edition, Figures, Receipt, Series


class Tally:
    """Plain lists that only the event loop touches, so counting takes no lock."""

    def __init__(self) -> None:
        self._cells: dict[Series, list[float]] = {}
        self._posted: dict[Series, tuple[float, ...]] | None = None  # None: the ledger has nothing.
        self._copy = Edition()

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

    def figures(self) -> Figures:
        return {series: tuple(cell) for series, cell in self._cells.items()}

    def account(self, router: str, gauges: Figures) -> Account:
        counts, posted = self.figures(), self._posted
        if posted is None:
            return Account(router, counts, gauges, self._copy.number, self._copy)
        changed = {series: now for series, now in counts.items() if posted.get(series) != now}
        return Account(router, changed, gauges, self._copy.number, None)

    def settle(self, account: Account, receipt: Receipt) -> None:
        if not receipt.taken:
            self._posted = None
        elif account.backup is not None:
            self._posted = dict(account.counts)
        elif self._posted is not None:
            self._posted.update(account.counts)
        if receipt.edition:
            self.keep(receipt.edition)

    def keep(self, edition: Edition) -> None:
        if edition.number > self._copy.number:
            self._copy = edition
