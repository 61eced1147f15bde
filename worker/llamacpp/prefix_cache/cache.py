"""The engine's `PrefixCache`: all of it that runs on the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from cluster.errors import TokenyardError
from cluster.protocol.kv_cache import AskPeer, CacheStats, Source, Store, Tier
from cluster.protocol.prefix import BLOCK_TOKENS
from worker.llamacpp.core.loop import Loop
from worker.llamacpp.prefix_cache.chain import Chain
from worker.llamacpp.prefix_cache.entry import Data, Entry
from worker.llamacpp.prefix_cache.offloader import Offloader
from worker.llamacpp.prefix_cache.peers import Peers, Question
from worker.llamacpp.prefix_cache.popularity import Popularity

Read = Callable[[Sequence[Entry]], Coroutine[Any, Any, list[Data | None]]]

_LIST_DISK_EVERY_S = 10.0  # Others may write to it.
_FLUSH_S = 20.0
_MOST_HOT_ENTRIES = 4096


class _Reader:
    """Runs reads on the event loop for the loop's thread."""

    def __init__(self, source: Source, read: Read) -> None:
        self.source, self.failed = source, False
        self._read = read
        self._event_loop = asyncio.get_running_loop()

    def read(self, entries: Sequence[Entry]) -> Future[list[Data | None]]:
        return asyncio.run_coroutine_threadsafe(self.fetch(entries), self._event_loop)

    async def fetch(self, entries: Sequence[Entry]) -> list[Data | None]:
        found = await self._read(entries)
        # One damaged file says nothing of the others, but a dead peer would be waited for again.
        self.failed |= self.source == "peer" and None in found
        return found


class LlamaCppPrefixCache:
    def __init__(self, loop: Loop, offloader: Offloader, kv_format: str) -> None:
        self.lookups = 0  # Under way.
        self._loop = loop
        self._offloader = offloader
        self._memory, self._disk = offloader.tiers.memory, offloader.tiers.disk
        self._counters = offloader.tiers.counters
        self._format = kv_format
        self._peers: Peers | None = None
        self._popularity = Popularity()
        self._on_disk: list[int] = []
        self._disk_listed = -math.inf, 0

    def connect(self, ask: AskPeer) -> None:
        self._peers = Peers(ask, self._format, self._loop.prefill_pace, self._counters)

    async def look_up(self, chain: Chain, peer: str | None, checkpoint: int = 0) -> None:
        """Note in the chain what the disk and the peer have. Memory is searched at admission."""
        self._popularity.note(chain.parents)
        self.lookups += 1
        try:
            if self._disk:
                reader = _Reader("disk", self._disk.read)
                chain.note(await self._disk.children(chain.parents), reader)
            if peer and self._peers and self._peers.are_quicker:
                reader = _Reader("peer", partial(self._peers.read, peer))
                tokens = len(chain.parents) * BLOCK_TOKENS
                chain.note(await self._peers.children(peer, chain.parents, tokens), reader)
                await self._keep_checkpoint(chain, reader, checkpoint)
        finally:
            self.lookups -= 1

    async def blocks(self) -> Mapping[int, Tier]:
        if self._disk:
            listed_at, writes = self._disk_listed
            if writes != self._disk.writes or time.monotonic() > listed_at + _LIST_DISK_EVERY_S:
                self._disk_listed = time.monotonic(), self._disk.writes
                self._on_disk = await self._disk.parents()
        blocks = dict.fromkeys(self._on_disk, Tier.DISK)
        resident = await self._loop.call(self._offloader.resident)
        for entries, tier in (self._memory.entries(), Tier.MEMORY), (resident, Tier.ENGINE):
            blocks |= {e.key: tier for e in entries if e.end - e.start >= BLOCK_TOKENS}
        return blocks

    async def answer(self, question: Any) -> Any:
        if not isinstance(question, Question) or question.kv_format != self._format:
            return None
        if question.kind == "read":
            return await self._read(question.about)
        held = await self._held()
        if question.kind == "hottest":
            return self._popularity.hottest(held)[:_MOST_HOT_ENTRIES]
        parents = set(question.about)
        on_disk = await self._disk.children(question.about) if self._disk else []
        return [entry for entry in held if entry.parent in parents] + on_disk

    async def warm(self, peers: Sequence[str]) -> None:
        """They may take half of the memory tier, so as to leave this replica's own prefixes."""
        held = await self._held()
        for address in peers:
            await self._copy_hottest(address, held, self._memory.capacity // 2 // len(peers))

    def stats(self) -> CacheStats:
        stored: dict[Store, int] = {"memory": self._memory.used}
        stored["disk"] = self._disk.folder.files.used if self._disk else 0
        return CacheStats(stored, dict(self._counters.loaded_tokens), dict(self._counters.faults))

    async def flush(self) -> None:
        """Let the disk have what it does not have yet."""
        if self._disk is None:
            return
        has_unsaved = self._loop.scheduler.has_unsaved
        with suppress(TimeoutError, TokenyardError):
            async with asyncio.timeout(_FLUSH_S):
                while await self._loop.call(has_unsaved) or self._disk.backlog:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    async def _keep_checkpoint(self, chain: Chain, peer: _Reader, length: int) -> None:
        """The sequence may load a later state, and its next turn will need this one."""
        if cells := chain.last_cells(length):
            entries = [entry for entry in (cells, cells.state) if chain.reader(entry) is peer]
            if cells.state in entries and self._memory.get(cells.state) is None:
                for entry, data in zip(entries, await peer.fetch(entries), strict=True):
                    if data is not None:
                        self._memory.put(entry, data)

    async def _held(self) -> set[Entry]:
        return {*await self._loop.call(self._offloader.resident), *self._memory.entries()}

    async def _read(self, entries: Sequence[Entry]) -> list[Data | None]:
        found = {entry: self._memory.get(entry) for entry in entries}

        def lacking() -> list[Entry]:
            return [entry for entry, data in found.items() if data is None]

        def copy(wanted: list[Entry]) -> dict[Entry, Data]:
            slots = self._offloader.resident()
            return {e: self._offloader.copy(slots[e], e) for e in wanted if e in slots}

        if lacking():
            found |= await self._loop.call(partial(copy, lacking()))
        if self._disk and lacking():
            found |= zip(lacking(), await self._disk.read(lacking()), strict=True)
        return list(found.values())

    async def _copy_hottest(self, address: str, held: set[Entry], room: int) -> None:
        if not (self._peers and room):
            return
        wanted = [entry for entry in await self._peers.hottest(address) if entry not in held]
        copied, size = [], self._offloader.batch_entries
        try:
            for start in range(0, len(wanted), size):
                batch = wanted[start : start + size]
                for entry, data in zip(batch, await self._peers.read(address, batch), strict=True):
                    if data is None or (room := room - len(data)) < 0:
                        return
                    self._memory.put(entry, data)
                    copied.append(entry)
        finally:
            held.update(copied)
            for entry in reversed(copied):  # The hottest is to be dropped last.
                self._memory.get(entry)
