"""A `Folder` behind threads, so that a slow or failing disk holds up nothing else."""

import asyncio
import errno
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cluster.errors import ConfigError
from worker.llamacpp.prefix_cache.counters import Counters
from worker.llamacpp.prefix_cache.entry import Data, Entry
from worker.llamacpp.prefix_cache.folder import Folder

Result = TypeVar("Result")

_MOST_BACKLOG_BYTES = 256 * 2**20
_PATIENCE_S = 10.0


class DiskTier:
    def __init__(self, folder: Folder, counters: Counters) -> None:
        self.folder = folder
        self.backlog = 0  # Bytes that wait to be written.
        self.writes = 0
        self._counters = counters
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "kv-writer")
        self._readers = ThreadPoolExecutor(2, "kv-reader")
        try:
            folder.files.open()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) and type(error) is not TimeoutError:
                raise ConfigError(
                    f"The KV cache cannot be kept in {folder.files.root}: "
                    f"{error.strerror or error}. "
                    "Set kv_cache.path to a folder that this user can write."
                ) from None
            counters.fault("write", error)

    @property
    def is_busy(self) -> bool:
        return self.backlog >= _MOST_BACKLOG_BYTES

    def write(self, entry: Entry, data: Data) -> None:
        if self.is_busy:
            self._counters.fault("write", "the disk is too slow for what is evicted")
        else:
            self._queue(lambda: self.folder.write(entry, data), len(data))

    def touch(self, entry: Entry) -> None:
        # It takes no memory, but a disk that hangs must not gather them without end.
        if not self.is_busy:
            self._queue(lambda: self.folder.touch(entry), 1024)

    async def parents(self) -> list[int]:
        return await self._reading(self.folder.parents, [])

    async def children(self, parents: Sequence[int]) -> list[Entry]:
        return await self._reading(lambda: self.folder.children(parents), [])

    async def read(self, entries: Sequence[Entry]) -> list[Data | None]:
        """It stops at the first that it cannot read."""
        found: list[Data | None] = []
        await self._reading(lambda: found.extend(map(self.folder.read, entries)), None)
        return (found + [None] * len(entries))[: len(entries)]

    def close(self) -> None:
        for threads in self._writer, self._readers:
            threads.shutdown(wait=False, cancel_futures=True)

    async def _reading(self, work: Callable[[], Result], default: Result) -> Result:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                return await asyncio.wrap_future(self._readers.submit(work))
        except OSError as error:
            self._counters.fault("read", str(error) or f"no answer in {_PATIENCE_S:g} s")
        except RuntimeError:  # It has been closed.
            pass
        return default

    def _queue(self, work: Callable[[], object], size: int) -> None:
        def run() -> None:
            try:
                work()
            except OSError as error:
                self._counters.fault("write", error)
            finally:
                with self._lock:
                    self.backlog -= size
                    self.writes += 1

        with self._lock:
            self.backlog += size
        self._writer.submit(run)
