"""The one actor through which routers and the autoscaler share state."""

import asyncio
import time
from typing import Any

import ray

from cluster.control.metrics_aggregator import Ack, ClusterMetrics, MetricsAggregator, MetricsUpdate
from cluster.control.peer_sync import Heartbeat, PeerState, PeerTable, PoolId
from cluster.protocol.engine import Load
from deployments.serve import names


class Coordinator:
    def __init__(self) -> None:
        self._peer_table = PeerTable()
        self._aggregator = MetricsAggregator(time.monotonic())
        self._decisions: dict[str, str] = {}

    def exchange(self, report: Heartbeat, update: MetricsUpdate) -> tuple[PeerState, Ack]:
        now = time.monotonic()
        return self._peer_table.exchange(report, now), self._aggregator.post(update, now)

    async def read_aggregator(self, update: MetricsUpdate) -> ClusterMetrics:
        """With everything that any router had counted when this was called."""
        asked = time.monotonic()
        self._aggregator.post(update, asked)
        while not self._aggregator.is_current(asked, time.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self._aggregator.read(time.monotonic())

    def note_load(self, pool: PoolId, replica: str, load: Load) -> None:
        self._aggregator.note_load(pool, replica, load, time.monotonic())

    def demand(self, pool: PoolId) -> int:
        return self._peer_table.demand(pool, time.monotonic())

    def record_decision(self, app: str, decision: str) -> None:
        self._decisions[app] = decision

    def decisions(self) -> dict[str, str]:
        return self._decisions


def find_coordinator() -> Any:
    """Start the coordinator if there is none. Ray restarts it, on any node, when it dies."""
    return (
        ray.remote(Coordinator)
        .options(
            name=names.COORDINATOR,
            namespace="serve",
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            label_selector=names.OFF_REPLICA_NODES,
            enable_task_events=False,
        )
        .remote()
    )
