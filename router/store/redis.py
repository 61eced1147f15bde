"""A store in Redis, which the routers of every node share. A record is a hash."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from router.store import redis_scripts as scripts
from router.store.backend import FORMAT_VERSION, TIMEOUT_S, Bytes, StoreError, check_format
from router.store.redis_scripts import PREFIX

_FORMAT_KEY = f"{PREFIX}format"


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._url = url
        self._place = f"at {urlsplit(url).netloc.rpartition('@')[2]}"  # Without the password.
        self._client: Redis | None = None

    async def open(self) -> None:
        async with self._redis() as redis:
            found, migrating = await redis.mget(_FORMAT_KEY, f"{PREFIX}migration")
            if found is None:
                await redis.set(_FORMAT_KEY, FORMAT_VERSION, nx=True)
                found = await redis.get(_FORMAT_KEY)
            version = int(found)
        check_format(version, self._place)
        migrating = migrating or version < FORMAT_VERSION
        while migrating:
            migrating = await self._run(scripts.MIGRATE)

    async def reserve(self, key: str, size: int, ttl_s: float, quota: Bytes) -> Bytes | None:
        arguments = key, size, _ms(ttl_s), quota.tenant, quota.store
        while (used := await self._run(scripts.RESERVE, *arguments)) == b"again":
            pass
        return Bytes(*used) if used else None

    async def put(self, key: str, fields: Mapping[str, bytes], ttl_s: float) -> None:
        await self._run(scripts.PUT, key, _ms(ttl_s), *chain(*fields.items()))

    async def read(self, key: str, *fields: str) -> list[bytes | None]:
        async with self._redis() as redis:
            return list(await redis.hmget(PREFIX + key, fields))

    async def update(self, key: str, fields: Mapping[str, bytes], unless: str) -> bool:
        return bool(await self._run(scripts.UPDATE, key, unless, *chain(*fields.items())))

    async def renew(self, keys: Sequence[str], ttl_s: float) -> None:
        await self._run(scripts.RENEW, _ms(ttl_s), *keys)

    async def delete(self, key: str) -> bool:
        return bool(await self._run(scripts.DELETE, key))

    async def close(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()

    async def _run(self, script: str, *arguments: object) -> Any:
        async with self._redis() as redis:
            return await redis.register_script(script)(args=arguments)

    @asynccontextmanager
    async def _redis(self) -> AsyncIterator[Any]:
        try:
            if self._client is None:
                # The client's own timeout uses `wait_for`, which can lose a cancellation on 3.11.
                pool = BlockingConnectionPool.from_url(self._url, socket_timeout=None)
                self._client = Redis.from_pool(pool)
            async with asyncio.timeout(TIMEOUT_S):
                yield self._client
        except (RedisError, OSError, ValueError) as error:
            cause = str(error).rstrip(".") or f"no answer in {TIMEOUT_S:g} s"
            raise StoreError(f"The response store {self._place} cannot be used: {cause}.") from None


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)
