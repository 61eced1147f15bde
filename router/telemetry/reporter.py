"""A router's side of the cluster's metrics: what it sends the aggregator, and reads back."""

from collections.abc import Awaitable, Callable

from cluster.control.metric_definitions import RUNNING, WAITING
from cluster.control.metrics_aggregator import (
    Ack,
    ClusterMetrics,
    MetricsUpdate,
    Samples,
    Series,
    Snapshot,
)
from router.fleet.fleet import Fleet
from router.telemetry.metrics import MetricsRegistry

ReadAggregator = Callable[[MetricsUpdate], Awaitable[ClusterMetrics]]


class MetricsReporter:
    def __init__(
        self, router: str, metrics: MetricsRegistry, fleet: Fleet, read: ReadAggregator | None
    ) -> None:
        """With no aggregator to `read`, the metrics are those of this router alone."""
        self._router = router
        self._metrics = metrics
        self._fleet = fleet
        self._read = read

    def update(self) -> MetricsUpdate:
        return self._metrics.update(self._router, self._gauges())

    def acknowledge(self, update: MetricsUpdate, ack: Ack) -> None:
        self._metrics.settle(update, ack)

    async def read(self) -> ClusterMetrics:
        if self._read is None:
            own = Snapshot(routers={self._router: self._metrics.samples()})
            return ClusterMetrics(own, self._gauges(), {})
        cluster = await self._read(self.update())
        self._metrics.keep(cluster.snapshot)
        return cluster

    def _gauges(self) -> Samples:
        gauges: dict[Series, tuple[float, ...]] = {}
        for model, admission in self._fleet.admissions.items():
            gauges[WAITING.name, model] = (admission.waiting,)
            for pool in admission.pools:
                gauges[RUNNING.name, model, pool] = (admission.running_on(pool),)
        return gauges
