"""The store that the configuration names. Nothing touches it until a request needs it."""

import asyncio
from pathlib import Path

from cluster.config.schema import Config, Responses
from router.store.backend import Backend, Bytes
from router.store.sqlite import SqliteBackend, default_path
from router.store.tenant_responses import TenantResponses
from router.tenants.keyring import Keyring
from router.tenants.keys import Key


class ResponseStore:
    def __init__(self, keys: Keyring) -> None:
        self.check_key = keys.check
        self.writers: set[asyncio.Task[None]] = set()  # Of background responses.
        # A response that began before the configuration changed ends in the store where it began.
        self._backends: dict[str | None, Backend] = {}

    def configure(self, config: Config) -> None:
        self._config = config.responses

    @property
    def why_missing(self) -> str:
        days = self._config.retention_days
        return f"It may have been deleted, made with store off, or left unused for {days:g} days."

    async def open(self, key: Key) -> TenantResponses:
        """The stored responses of the key's tenant."""
        self.check_key(key)
        config = self._config
        if config.store not in self._backends:
            self._backends[config.store] = _backend(config)
        backend = self._backends[config.store]
        await backend.open()
        quota = Bytes(config.max_tenant_bytes, config.max_bytes)
        return TenantResponses(backend, key.tenant, config.retention_days * 24 * 3600, quota)

    def stay_open_for(self, writer: asyncio.Task[None]) -> None:
        self.writers.add(writer)
        writer.add_done_callback(self.writers.discard)

    async def close(self) -> None:
        while self.writers:
            await asyncio.wait(self.writers)
        for backend in self._backends.values():
            await backend.close()


def _backend(config: Responses) -> Backend:
    if config.store and config.in_redis:
        from router.store.redis import RedisBackend

        return RedisBackend(config.store)
    return SqliteBackend(Path(config.store) if config.store else default_path())
