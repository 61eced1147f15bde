"""Asks other replicas for their entries."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cluster.errors import UnavailableError
from cluster.protocol.kv_cache import AskPeer
from worker.llamacpp.prefix_cache.counters import Counters
from worker.llamacpp.prefix_cache.entry import Data, Entry
from worker.pace import Pace

_READS_AT_ONCE = 2  # Each takes room in Ray's object store.
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 3.0, 30.0


class Question(NamedTuple):
    kv_format: str
    kind: Literal["children", "read", "hottest"]
    about: Sequence[Any] = ()  # Parents, or entries.


class Peers:
    def __init__(self, ask: AskPeer, kv_format: str, computing: Pace, counters: Counters) -> None:
        self._ask = ask
        self._format = kv_format
        self._computing = computing
        self._counters = counters
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._pace = Pace(lasts_s=30)  # After which a transfer is tried again.

    @property
    def are_quicker(self) -> bool:
        """Than computing, as far as both have been measured."""
        reading, computing = self._pace.seconds_per_token, self._computing.seconds_per_token
        return reading is None or computing is None or reading < computing

    async def children(self, address: str, parents: Sequence[int], tokens: int) -> list[Entry]:
        return await self._answer(address, Question(self._format, "children", parents), tokens)

    async def hottest(self, address: str) -> list[Entry]:
        return await self._answer(address, Question(self._format, "hottest"), 0)

    async def read(self, address: str, entries: Sequence[Entry]) -> list[Data | None]:
        tokens = sum(entry.end - entry.start for entry in entries)
        async with self._reading:
            began = time.monotonic()
            question = Question(self._format, "read", entries)
            found: list[Data | None] = await self._answer(address, question, entries[-1].end)
            if found:
                self._pace.record(time.monotonic() - began, tokens)
                if None in found:
                    self._counters.fault("load", "a peer no longer has what it listed")
        return found or [None] * len(entries)

    async def _answer(self, address: str, question: Question, tokens: int) -> list[Any]:
        """It waits about as long as computing the tokens would take."""
        computing = self._computing.seconds_per_token
        patience = tokens * computing if computing else _MOST_PATIENCE_S / 3
        try:
            async with asyncio.timeout(min(max(patience, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)):
                return await self._ask(address, question) or []
        except (UnavailableError, TimeoutError) as error:
            self._counters.fault("peer", str(error) or "it did not answer in time")
            return []
