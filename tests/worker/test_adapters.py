"""The bound on adapters in memory, which is the same for both engines."""

import asyncio

import pytest

from cluster.errors import EngineError, ModelError, UnavailableError
from cluster.protocol.engine import Adapter
from worker.adapters import Adapters


class Loader:
    def __init__(self):
        self.prepared, self.events, self.broken = [], [], set()

    def prepare(self, adapter):
        self.prepared.append(adapter.source)
        if adapter.source in self.broken:
            raise ModelError("it is broken")
        return adapter.source

    async def load(self, number, path):
        self.events.append(f"load {path}")
        return number

    async def free(self, handle):
        self.events.append(f"free {handle}")


@pytest.fixture
def loader():
    return Loader()


async def use(adapters, name):
    async with adapters.use(Adapter(name)) as handle:
        return handle


async def waiting(adapters, name):
    """A request that has its files, and waits for room."""
    task = asyncio.create_task(use(adapters, name))
    await asyncio.sleep(0)
    while adapters.preparing:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    return task


async def test_requests_that_come_together_prepare_it_once_even_if_the_first_leaves(loader):
    adapters = Adapters(loader, 1)
    first, *rest = (asyncio.create_task(use(adapters, "a")) for _ in range(4))
    await asyncio.sleep(0)
    assert adapters.preparing == 4
    first.cancel()
    assert await asyncio.gather(*rest) == [1, 1, 1]
    assert (loader.prepared, loader.events) == (["a"], ["load a"])


async def test_a_busy_adapter_stays_and_cannot_keep_another_out(loader):
    adapters = Adapters(loader, 1)
    async with adapters.use(Adapter("a")):
        tasks = [await waiting(adapters, name) for name in "ba"]
        assert loader.events == ["load a"]
    assert await asyncio.gather(*tasks) == [2, 3]
    assert loader.events[1:] == ["free 1", "load b", "free 2", "load a"]


async def test_the_one_unused_for_longest_leaves(loader):
    adapters = Adapters(loader, 2)
    assert [await use(adapters, name) for name in "abaca"] == [1, 2, 1, 3, 1]
    assert loader.events == ["load a", "load b", "free 2", "load c"]


async def test_a_failure_is_tried_again(loader):
    adapters = Adapters(loader, 1)
    loader.broken.add("a")
    with pytest.raises(EngineError, match="a did not load: it is broken"):
        await use(adapters, "a")
    loader.broken.clear()
    assert await use(adapters, "a") == 1


async def test_closing_ends_a_wait_for_room(loader):
    adapters = Adapters(loader, 1)
    async with adapters.use(Adapter("a")):
        task = await waiting(adapters, "b")
        adapters.close()
        with pytest.raises(UnavailableError):
            await task
