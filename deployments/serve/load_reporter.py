"""Pushes a replica's load to the coordinator.

A call to ask for it would count as demand, and could wake the pool.
"""

import asyncio
import math
import time
from typing import Any

import ray
from ray.exceptions import RayError

from cluster.control.peer_sync import PoolId
from cluster.protocol.engine import Engine, Load
from deployments.serve import names

REPORT_EVERY_S = 1.0
# An idle replica reports too: a new coordinator must learn its totals, and it would count
# them twice if it had taken the replica for gone.
REPORT_IDLE_EVERY_S = 30.0
_PATIENCE_S = 2.0


class LoadReporter:
    def __init__(self, engine: Engine, pool: PoolId, replica: str) -> None:
        self._engine, self._pool, self._replica = engine, pool, replica
        self._coordinator: Any = None
        self._reported: Load | None = None
        self._reported_at = -math.inf

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            load = self._engine.load()
            news = load.kv_usage or load.waiting or load != self._reported
            if news or time.monotonic() - self._reported_at >= REPORT_IDLE_EVERY_S:
                await self.report()

    async def report(self) -> None:
        load = self._engine.load()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                # Not `find_coordinator`: one started here would join our placement group.
                self._coordinator = self._coordinator or await asyncio.to_thread(
                    ray.get_actor, names.COORDINATOR, "serve"
                )
                await self._coordinator.note_load.remote(self._pool, self._replica, load)
        except (ValueError, TimeoutError, RayError):
            self._coordinator = None
        else:
            self._reported, self._reported_at = load, time.monotonic()
