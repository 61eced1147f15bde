"""Which LoRA adapters vLLM holds.

Left to itself, vLLM loads an adapter in the middle of a step, where a broken one ends the engine,
and lets busy adapters keep a waiting one out forever. So no request reaches it before its adapter.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.adapters import fetch_adapter
from cluster.contract import Adapter
from cluster.errors import EngineError, ModelError, UnavailableError
from worker.vllm.launch import one_line

SHUT_DOWN = "The replica has shut down."
_FIRST_NUMBER = 2**20  # vLLM numbers the dummies that it warms up with from 1.


@dataclass(eq=False, slots=True)
class _Copy:
    """One loading of an adapter. Its number is never used again, and so neither is its KV cache."""

    adapter: Adapter
    number: int
    users: int = 0
    fetched: bool = False
    loading: asyncio.Task[Any] = field(init=False)


class Adapters:
    def __init__(self, llm: Any, capacity: int) -> None:
        self._llm = llm
        self._capacity = capacity
        self._numbers = itertools.count(_FIRST_NUMBER)
        self._open: dict[Adapter, _Copy] = {}  # Loaded or on their way, and taking new users.
        self._held: list[_Copy] = []  # In vLLM, the longest unused first.
        self._turn = asyncio.Lock()  # Which serves its waiters in order.
        self._released = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def use(self, adapter: Adapter | None) -> AsyncIterator[Any]:
        """A `LoRARequest` for an adapter that vLLM holds until the block ends."""
        if adapter is None:
            yield None
            return
        if (copy := self._open.get(adapter)) is None:
            copy = self._open[adapter] = _Copy(adapter, next(self._numbers))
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
    def downloading(self) -> int:
        """How many streams wait for an adapter's files."""
        return sum(copy.users for copy in self._open.values() if not copy.fetched)

    def close(self) -> None:
        self._closed = True
        self._released.set()

    async def _load(self, copy: _Copy) -> Any:
        try:
            folder = await asyncio.to_thread(fetch_adapter, copy.adapter)
            copy.fetched = True
            async with self._turn:
                await self._make_room()
                lora = await self._add(copy, folder)
                self._held.append(copy)
                return lora
        except Exception as error:
            self._retire(copy)  # So that the next request tries again.
            if isinstance(error, ModelError | OSError):
                source = copy.adapter.source
                raise EngineError(f"The adapter {source} did not load: {error}") from error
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
        await self._llm.remove_lora(idle[0].number)

    def _retire(self, copy: _Copy) -> None:
        if self._open.get(copy.adapter) is copy:
            del self._open[copy.adapter]

    async def _add(self, copy: _Copy, folder: Path) -> Any:
        from vllm.lora.request import LoRARequest

        lora = LoRARequest(f"adapter-{copy.number}", copy.number, str(folder))
        try:
            await self._llm.add_lora(lora)
        except Exception as error:
            if self._closed or self._llm.errored:
                raise
            cause = one_line(error).removeprefix("Call to add_lora method failed: ")
            raise ModelError(cause) from error
        return lora
