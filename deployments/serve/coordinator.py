"""The one actor through which routers and the autoscaler share state."""

import asyncio
import time
from typing import Any

import ray

from cluster.control.metrics_aggregator import Account, Ledger, Reading, Receipt
from cluster.control.peer_sync import Board, Peers, PoolId, Report
from cluster.protocol.engine import Load
from deployments.serve import names


class Coordinator:
    def __init__(self) -> None:
        self._board = Board()
        self._ledger = Ledger(time.monotonic())
        self._decisions: dict[str, str] = {}

    def exchange(self, report: Report, account: Account) -> tuple[Peers, Receipt]:
        now = time.monotonic()
        return self._board.exchange(report, now), self._ledger.post(account, now)

    async def read_ledger(self, account: Account) -> Reading:
        """With everything that any router had counted when this was called."""
        asked = time.monotonic()
        self._ledger.post(account, asked)
        while not self._ledger.is_current(asked, time.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self._ledger.read(time.monotonic())

    def note_load(self, pool: PoolId, replica: str, load: Load) -> None:
        self._ledger.note_load(pool, replica, load, time.monotonic())

    def demand(self, pool: PoolId) -> int:
        return self._board.demand(pool, time.monotonic())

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
