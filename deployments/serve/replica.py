"""The Serve deployment that owns one engine."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from ray import serve

from cluster.contract import LocalEngine, Origin, Request, TokenBatch
from deployments.serve.logs import log_with_serve
from worker.loading import ReplicaSpec
from worker.supervision import Supervised

Loader = Callable[[ReplicaSpec], Awaitable[LocalEngine]]


class ReplicaDeployment:
    async def __init__(self, spec: ReplicaSpec, load: Loader) -> None:  # type: ignore[misc]
        log_with_serve()
        self._spec = spec
        origin = Origin(spec.pool, serve.get_replica_context().replica_id.unique_id)
        self._supervised = Supervised(await load(spec), origin, spec.messages_per_second)

    async def reconfigure(self, settings: dict[str, Any]) -> None:
        self._supervised.stall_timeout_s = settings["stall_timeout_s"]

    async def generate(
        self, request: Request, *, replica: str | None
    ) -> AsyncGenerator[TokenBatch, None]:
        """`replica` is for the request router, which reads the call's arguments."""
        async with aclosing(self._supervised.generate(request)) as batches:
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
            await supervised.engine.close()


class PoolEntrance:
    """The ingress that every application must have. Nothing calls it, so it never runs.

    As the ingress themselves, replicas would each open an HTTP port, and Serve would refuse them a
    request router.
    """

    def __init__(self, replicas: object) -> None:
        pass
