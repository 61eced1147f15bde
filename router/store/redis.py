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

from router.store.backend import FORMAT_VERSION, TIMEOUT_S, StoreError, check_format

_PREFIX = "tokenyard:responses:"
_FORMAT_KEY = f"{_PREFIX}format"

_UPDATE = """
if redis.call('EXISTS', KEYS[1]) == 0 or redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
    return 0
end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return 1
"""


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._url = url
        self._place = f"at {urlsplit(url).netloc.rpartition('@')[2]}"  # Without the password.
        self._client: Redis | None = None

    async def open(self) -> None:
        async with self._redis() as redis:
            found = await redis.get(_FORMAT_KEY)
            if found is None:
                await redis.set(_FORMAT_KEY, FORMAT_VERSION, nx=True)
                found = await redis.get(_FORMAT_KEY)
            check_format(int(found), self._place)

    async def put(self, key: str, fields: Mapping[str, bytes], ttl_s: float) -> None:
        async with self._redis() as redis, redis.pipeline() as steps:
            steps.delete(_PREFIX + key).hset(_PREFIX + key, mapping=fields)
            await steps.pexpire(_PREFIX + key, math.ceil(ttl_s * 1000)).execute()

    async def read(self, key: str, *fields: str) -> list[bytes | None]:
        async with self._redis() as redis:
            return list(await redis.hmget(_PREFIX + key, fields))

    async def update(self, key: str, fields: Mapping[str, bytes], unless: str) -> bool:
        async with self._redis() as redis:
            return bool(
                await redis.eval(_UPDATE, 1, _PREFIX + key, unless, *chain(*fields.items()))
            )

    async def renew(self, keys: Sequence[str], ttl_s: float) -> None:
        async with self._redis() as redis, redis.pipeline() as steps:
            for key in keys:
                steps.pexpire(_PREFIX + key, math.ceil(ttl_s * 1000))
            await steps.execute()

    async def delete(self, key: str) -> bool:
        async with self._redis() as redis:
            return bool(await redis.delete(_PREFIX + key))

    async def close(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()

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
