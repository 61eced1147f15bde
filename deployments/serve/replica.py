"""The Serve deployment that owns one engine."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from cluster.contract import LocalEngine, Origin, Request, TokenBatch
from cluster.tracing import Trace, flush_spans
from deployments.serve import names
from deployments.serve.logs import log_with_serve
from worker.loading import ReplicaSpec
from worker.spans import traced
from worker.supervision import Supervised

Loader = Callable[[ReplicaSpec], Awaitable[LocalEngine]]

REPORT_KV_USAGE_EVERY_S = 1.0


class ReplicaDeployment:
    async def __init__(self, spec: ReplicaSpec, load: Loader) -> None:  # type: ignore[misc]
        log_with_serve()
        self._spec = spec
        self._origin = Origin(spec.pool, serve.get_replica_context().replica_id.unique_id)
        self._supervised = Supervised(await load(spec), self._origin, spec.pace)
        self._reporting = asyncio.create_task(self._report_kv_usage())

    async def reconfigure(self, settings: dict[str, Any]) -> None:
        self._supervised.stall_timeout_s = settings["stall_timeout_s"]

    async def generate(
        self, request: Request, *, replica: str | None, trace: Trace | None = None
    ) -> AsyncGenerator[TokenBatch, None]:
        """`replica` is for the request router, which reads the call's arguments."""
        batches = self._supervised.generate(request)
        if trace:
            batches = traced(batches, trace, request, self._origin)
        async with aclosing(batches):
            async for batch in batches:
                yield batch

    async def wake(self) -> None:
        """Any call makes Serve start a pool that is at zero."""

    async def check_health(self) -> None:
        await self._supervised.check_health()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to every router along with the replica's address."""
        info = await self._supervised.engine.info()
        return {
            "info": asdict(info) | {"capabilities": sorted(map(str, info.capabilities))},
            "slots": self._spec.max_sequences,
            "lineage": self._spec.lineage,
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"kv_usage": self._supervised.engine.load().kv_usage}

    async def __del__(self) -> None:
        if supervised := getattr(self, "_supervised", None):
            self._reporting.cancel()
            await supervised.engine.close()
        await asyncio.to_thread(flush_spans)

    async def _report_kv_usage(self) -> None:
        """Pushed, since a call to ask for it would count as demand, and could wake the pool."""
        coordinator: Any = None
        earlier = 0.0
        while True:
            await asyncio.sleep(REPORT_KV_USAGE_EVERY_S)
            if (usage := self._supervised.engine.load().kv_usage) or earlier:
                try:
                    # Not `find_coordinator`: one started here would join our placement group.
                    coordinator = coordinator or await asyncio.to_thread(
                        ray.get_actor, names.COORDINATOR, "serve"
                    )
                    await coordinator.note_kv_usage.remote(self._origin.replica, usage)
                except (ValueError, RayError):
                    coordinator = None
            earlier = usage


class PoolEntrance:
    """The ingress that every application must have. Nothing calls it, so it never runs.

    As the ingress themselves, replicas would each open an HTTP port, and Serve would refuse them a
    request router.
    """

    def __init__(self, replicas: object) -> None:
        pass
