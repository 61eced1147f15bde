"""Pushes a replica's load, and what it has cached, to the coordinator.

A call to ask for them would count as demand, and could wake the pool.
"""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from cluster.control.cache_directory import CacheIndex, CacheOwner
from cluster.errors import TokenyardError
from cluster.protocol.engine import Engine, Load
from deployments.serve import names

REPORT_EVERY_S = 1.0
# An idle replica reports too: a new coordinator must learn its totals, and it would count
# them twice if it had taken the replica for gone.
REPORT_IDLE_EVERY_S = 30.0
_PATIENCE_S = 2.0


class LoadReporter:
    def __init__(self, engine: Engine, owner: CacheOwner) -> None:
        self._engine, self._owner = engine, owner
        self._coordinator: Any = None
        self._reported: Load | None = None
        self._index = CacheIndex()
        self._acknowledged = 0

    async def report(self) -> bool:
        load = self._engine.load()
        if taken := await self._call("note_load", self._owner.pool, self._owner.replica, load):
            self._reported = load
        return bool(taken)

    async def peers(self) -> list[str]:
        return await self._call("cache_peers", self._owner) or []

    async def withdraw(self) -> None:
        await self._call("withdraw_cache", self._owner.replica)

    async def report_load(self) -> None:
        due = -math.inf
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            load = self._engine.load()
            news = load.kv_usage or load.waiting or load != self._reported
            if (news or time.monotonic() >= due) and await self.report():
                due = time.monotonic() + REPORT_IDLE_EVERY_S

    async def report_cache(self) -> None:
        """Apart from the load, as the engine may list its blocks only after a long step."""
        due, listed = -math.inf, None
        while cache := self._engine.cache:
            if (load := self._engine.load()) != listed or time.monotonic() >= due:
                with suppress(TokenyardError):
                    if (blocks := await cache.blocks()) is not None:
                        self._index.replace(blocks)
                listed = load
            update = self._index.since(self._acknowledged)
            if update or time.monotonic() >= due:
                serial = await self._call("note_cache", self._owner, update)
                if serial is not None:
                    self._acknowledged, due = serial, time.monotonic() + REPORT_IDLE_EVERY_S
            await asyncio.sleep(REPORT_EVERY_S)

    async def _call(self, method: str, *args: Any) -> Any:
        """None if the coordinator is silent."""
        try:
            async with asyncio.timeout(_PATIENCE_S):
                # Not `find_coordinator`: one started here would join our placement group.
                self._coordinator = self._coordinator or await asyncio.to_thread(
                    ray.get_actor, names.COORDINATOR, "serve"
                )
                return await getattr(self._coordinator, method).remote(*args)
        except (ValueError, TimeoutError, RayError):
            self._coordinator = None
            return None
