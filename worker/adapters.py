"""Which LoRA adapters an engine holds: a bounded number, none of which leaves while in use."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from cluster.errors import EngineError, ModelError, UnavailableError
from cluster.protocol.engine import Adapter

SHUT_DOWN = "The replica has shut down."

Handle = TypeVar("Handle")


class Loader(Protocol[Handle]):
    """An engine's own part. It refuses an adapter with a `ModelError`."""

    def prepare(self, adapter: Adapter) -> Path:
        """Block while it downloads and converts."""

    async def load(self, number: int, path: Path) -> Handle:
        """`number` is above 0 and never used again, so that no two loadings share a KV cache."""

    async def free(self, handle: Handle) -> None: ...


@dataclass(eq=False)
class _Copy(Generic[Handle]):
    """One loading of an adapter, which all who ask for it meanwhile wait for."""

    adapter: Adapter
    users: int = 0
    prepared: bool = False
    loading: asyncio.Task[Handle] = field(init=False)


class Adapters(Generic[Handle]):
    def __init__(self, loader: Loader[Handle], capacity: int) -> None:
        self._loader = loader
        self._capacity = capacity
        self._numbers = itertools.count(1)
        self._open: dict[Adapter, _Copy[Handle]] = {}  # Loaded or coming, and taking new users.
        self._held: list[_Copy[Handle]] = []  # In the engine, the longest unused first.
        self._turn = asyncio.Lock()  # Which serves its waiters in order.
        self._released = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def use(self, adapter: Adapter | None) -> AsyncIterator[Handle | None]:
        """The engine holds the adapter until the block ends."""
        if adapter is None:
            yield None
            return
        if (copy := self._open.get(adapter)) is None:
            copy = self._open[adapter] = _Copy(adapter)
            copy.loading = asyncio.create_task(self._load(copy))
        copy.users += 1
        try:
            yield await asyncio.shield(copy.loading)
        finally:
            copy.users -= 1
            if copy in self._held:
                self._held.remove(copy)
                self._held.append(copy)
            self._released.set()

    @property
    def preparing(self) -> int:
        """How many streams wait for an adapter's files."""
        return sum(copy.users for copy in self._open.values() if not copy.prepared)

    def close(self) -> None:
        self._closed = True
        self._released.set()

    async def _load(self, copy: _Copy[Handle]) -> Handle:
        try:
            path = await asyncio.to_thread(self._loader.prepare, copy.adapter)
            copy.prepared = True
            async with self._turn:
                await self._make_room()
                handle = await self._loader.load(next(self._numbers), path)
                self._held.append(copy)
                return handle
        except Exception as error:
            self._retire(copy)  # So that the next request tries again.
            if isinstance(error, ModelError | OSError):
                source, cause = copy.adapter.source, str(error).rstrip(".")
                raise EngineError(f"The adapter {source} did not load: {cause}.") from error
            raise

    async def _make_room(self) -> None:
        if len(self._held) < self._capacity:
            return
        # If all are in use, the least used takes no more requests, so that it must come free.
        self._retire(min(self._held, key=lambda copy: copy.users))
        while not (idle := [copy for copy in self._held if not copy.users]):
            if self._closed:
                raise UnavailableError(SHUT_DOWN)
            self._released.clear()
            await self._released.wait()
        self._retire(idle[0])
        self._held.remove(idle[0])
        await self._loader.free(idle[0].loading.result())

    def _retire(self, copy: _Copy[Handle]) -> None:
        if self._open.get(copy.adapter) is copy:
            del self._open[copy.adapter]
