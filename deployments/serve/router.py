"""The Serve deployment that takes HTTP requests."""

import asyncio
import logging
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from cluster.config import Config
from deployments.serve.coordinator import find_coordinator
from deployments.serve.logs import log_with_serve
from deployments.serve.remote_pool import connect
from deployments.serve.survey import survey
from router.api.app import build_app
from router.service import Service
from router.status import Survey, status

logger = logging.getLogger(__name__)

REPORT_EVERY_S = 0.25
REPORT_ALONE_EVERY_S = 1.0  # Only the autoscaler listens then.


class RouterDeployment:
    async def __init__(self) -> None:  # type: ignore[misc]
        log_with_serve()
        self._service = Service(serve.get_replica_context().replica_id.unique_id, connect)
        self._reporting = asyncio.create_task(self._report_forever())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service, self._survey)

    async def reconfigure(self, settings: dict[str, Any]) -> None:
        self._service.configure(Config.model_validate(settings["config"]))
        if not self._service.config.responses.in_redis and await asyncio.to_thread(_nodes) > 1:
            logger.warning(
                "This cluster has several nodes, and each keeps its own stored responses. "
                "Set responses.store to a redis:// URL."
            )

    async def __del__(self) -> None:
        """Serve awaits this once the open requests are done, within `drain_timeout_s`."""
        await self._service.close()

    async def status(self) -> dict[str, Any]:
        """`/status` for the command line, which holds Ray's token and no API key."""
        return status(self._service, await self._survey())

    async def _survey(self) -> Survey:
        models = [entry.config for entry in self._service.catalog.entries.values()]
        return await survey((model.name, pool.label) for model in models for pool in model.pools)

    async def _report_forever(self) -> None:
        coordinator = await asyncio.to_thread(find_coordinator)
        reachable, alone = True, False
        while True:
            report = self._service.report()
            try:
                peers = await asyncio.wait_for(coordinator.exchange.remote(report), 2.0)
            except (TimeoutError, RayError):
                if reachable:
                    logger.warning("The coordinator is silent: serving on this router's share.")
                reachable = False
            else:
                self._service.hear(report, peers)
                reachable, alone = True, not peers.demands
            await asyncio.sleep(REPORT_ALONE_EVERY_S if alone else REPORT_EVERY_S)


def _nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
