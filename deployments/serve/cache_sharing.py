"""A replica's prefix cache among those of its pool: from a warm start to its drain."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cluster.errors import TokenyardError
from cluster.protocol.kv_cache import PrefixCache
from deployments.serve.load_reporter import LoadReporter
from deployments.serve.peers import ask_peer, call_replica

_WARM_FROM_PEERS = 3
_WARM_START_S = 5.0
_WARM_PEER_S = 1.5
# A draining replica stays until its peers have asked it nothing for this long.
_QUIET_S = 1.0
_LINGER_S = 60.0


class CacheSharing:
    def __init__(self, cache: PrefixCache, reporter: LoadReporter, address: str) -> None:
        self._cache = cache
        self._reporter = reporter
        self._address = address
        self._wanted_at = -math.inf
        cache.connect(ask_peer)

    async def start_warm(self) -> None:
        await self.warm((await self._reporter.peers())[:_WARM_FROM_PEERS], _WARM_START_S)

    async def warm(self, peers: Sequence[str], within_s: float) -> None:
        with suppress(TimeoutError, TokenyardError):
            async with asyncio.timeout(within_s):
                if peers:
                    await self._cache.warm(peers)

    async def answer(self, question: Any) -> Any:
        try:
            return await self._cache.answer(question)
        finally:
            self.expect_questions()

    def expect_questions(self) -> None:
        self._wanted_at = time.monotonic()

    async def leave(self) -> None:
        """Streams that were handed over take their caches, and then a peer takes the hottest."""
        await self._reporter.withdraw()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while (left := self._wanted_at + _QUIET_S - time.monotonic()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(left)
        for emptiest in (await self._reporter.peers())[-1:]:
            with suppress(TimeoutError, TokenyardError):
                async with asyncio.timeout(2 * _WARM_PEER_S):
                    await call_replica(emptiest, "warm", [self._address], _WARM_PEER_S)
