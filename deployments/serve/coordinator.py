"""The one actor through which routers and the autoscaler share state."""

import time
from typing import Any

import ray

from cluster.board import Board, Peers, PoolId, Report
from deployments.serve import names


class Coordinator:
    def __init__(self) -> None:
        self._board = Board()
        self._decisions: dict[str, str] = {}

    def exchange(self, report: Report) -> Peers:
        return self._board.exchange(report, time.monotonic())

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
            enable_task_events=False,
        )
        .remote()
    )
