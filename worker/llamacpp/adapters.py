"""Which LoRA adapters are in memory: a bounded number, none of which leaves while in use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cluster.contract import Adapter


@dataclass(slots=True)
class _Loaded:
    path: Path
    handle: int
    users: int = 0


class Adapters:
    def __init__(
        self,
        limit: int,
        prepare: Callable[[Adapter], Path],
        load: Callable[[int, Path], Awaitable[None]],
        free: Callable[[int], None],
    ) -> None:
        """`prepare` blocks while it downloads and converts. The other two take a handle above 0."""
        self.preparing = 0
        self._handles = count(1)
        self._limit = limit
        self._prepare, self._load, self._free = prepare, load, free
        self._loaded: dict[Adapter, _Loaded] = {}  # Least recently used first.
        # Requests pass in their order, so busy adapters cannot keep out one that waits for room.
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def lease(self, adapter: Adapter) -> AsyncIterator[int]:
        path = known.path if (known := self._loaded.get(adapter)) else await self._path(adapter)
        async with self._turn:
            if (loaded := self._loaded.pop(adapter, None)) is None:
                await self._make_room()
                loaded = _Loaded(path, next(self._handles))
                try:
                    await self._load(loaded.handle, path)
                except BaseException:
                    self._free(loaded.handle)  # A cancelled load may have ended all the same.
                    raise
            self._loaded[adapter] = loaded
            loaded.users += 1
        try:
            yield loaded.handle
        finally:
            loaded.users -= 1
            self._released.set()

    async def _path(self, adapter: Adapter) -> Path:
        self.preparing += 1
        try:
            return await asyncio.to_thread(self._prepare, adapter)
        finally:
            self.preparing -= 1

    async def _make_room(self) -> None:
        while len(self._loaded) >= self._limit:
            if unused := next((a for a, loaded in self._loaded.items() if not loaded.users), None):
                self._free(self._loaded.pop(unused).handle)
            else:
                self._released.clear()
                await self._released.wait()
