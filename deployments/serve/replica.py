"""The Serve deployment that owns one engine."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from pydantic_core import to_jsonable_python
from ray import serve

from cluster.background import supervise
from cluster.protocol.engine import Engine, EngineRequest
from cluster.protocol.replica import Origin, Replica, ReplicaMessage
from cluster.tracing import Trace, flush_spans
from deployments.serve import names
from deployments.serve.load_reporter import LoadReporter
from deployments.serve.logs import log_with_serve
from worker.llamacpp.thread_limit import limit_threads
from worker.replica_spec import ReplicaSpec
from worker.supervision import Supervised
from worker.tracing import traced

Loader = Callable[[ReplicaSpec], Awaitable[Engine]]


class ReplicaDeployment:
    async def __init__(self, spec: ReplicaSpec, load: Loader) -> None:  # type: ignore[misc]
        log_with_serve()
        self._spec = spec
        context = serve.get_replica_context()
        self._origin = Origin(spec.pool, context.replica_id.unique_id)
        engine = await load(spec)
        self._slots = (await engine.info()).max_sequences or spec.sequence_limit
        self._supervised = Supervised(engine, self._origin, spec.coalescing)
        self._reporter = LoadReporter(engine, names.pool_of(context.app_name), self._origin.replica)
        self._reporting = supervise(self._reporter.run, "The report of the replica's load")

    async def reconfigure(self, settings: dict[str, Any]) -> None:
        self._supervised.stall_timeout_s = settings["stall_timeout_s"]
        limit_threads(settings.get("threads"))

    async def run(
        self, request: EngineRequest, *, replica: str | None, trace: Trace | None = None
    ) -> AsyncGenerator[ReplicaMessage, None]:
        """`replica` is for the request router, which reads the call's arguments."""
        messages = self._supervised.run(request)
        if trace:
            messages = traced(messages, trace, request, self._origin)
        async with aclosing(messages):
            async for message in messages:
                yield message

    async def wake(self) -> None:
        """Any call makes Serve start a pool that is at zero."""

    async def check_health(self) -> None:
        await self._supervised.check_health()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to every router along with the replica's address."""
        info = await self._supervised.engine.info()
        card = Replica(self._origin.replica, info, self._slots, self._spec.weights_id)
        return dict(to_jsonable_python(card))

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"kv_usage": self._supervised.engine.load().kv_usage, "slots": self._slots}

    async def __del__(self) -> None:
        if supervised := getattr(self, "_supervised", None):
            self._reporting.cancel()
            await self._reporter.report()
            await supervised.engine.close()
        await asyncio.to_thread(flush_spans)


class PoolEntrance:
    """The ingress that every application must have. Nothing calls it, so it never runs.

    As the ingress themselves, replicas would each open an HTTP port, and Serve would refuse them a
    request router.
    """

    def __init__(self, replicas: object) -> None:
        pass
