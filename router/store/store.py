"""The store that the configuration names. Nothing touches it until a request needs it."""

from pathlib import Path

from cluster.config.schema import Responses
from router.store.backend import Backend, Bytes
from router.store.sqlite import SqliteBackend, default_path
from router.store.tenant_responses import TenantResponses


class Store:
    def __init__(self) -> None:
        # A response that began before the configuration changed ends in the store where it began.
        self._backends: dict[str | None, Backend] = {}

    async def open(self, config: Responses, tenant: str) -> TenantResponses:
        if config.store not in self._backends:
            self._backends[config.store] = _backend(config)
        backend = self._backends[config.store]
        await backend.open()
        quota = Bytes(config.max_tenant_bytes, config.max_bytes)
        return TenantResponses(backend, tenant, config.retention_days * 24 * 3600, quota)

    async def close(self) -> None:
        for backend in self._backends.values():
            await backend.close()


def _backend(config: Responses) -> Backend:
    if config.store and config.in_redis:
        from router.store.redis import RedisBackend

        return RedisBackend(config.store)
    return SqliteBackend(Path(config.store) if config.store else default_path())
