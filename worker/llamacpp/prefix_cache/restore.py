"""The entries that one sequence is loading, read a little ahead of their turn."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from cluster.protocol.kv_cache import Source
from worker.llamacpp.prefix_cache.chain import Chain
from worker.llamacpp.prefix_cache.entry import Data, Entry, Reader
from worker.llamacpp.prefix_cache.memory_tier import MemoryTier

_READS_AHEAD = 2


@dataclass(slots=True)
class _Batch:
    reader: Reader | None  # None is the memory tier, whose data is held from the start.
    entries: list[Entry]
    data: list[Data | None]
    reading: Future[list[Data | None]] | None = None


class Restore:
    def __init__(
        self, entries: list[Entry], chain: Chain, memory: MemoryTier, batch_entries: int
    ) -> None:
        self._batches: deque[_Batch] = deque()
        for entry in entries:
            data = memory.get(entry)
            reader = chain.reader(entry) if data is None else None
            last = self._batches[-1] if self._batches else None
            if reader and last and last.reader is reader and len(last.entries) < batch_entries:
                last.entries.append(entry)
            else:
                self._batches.append(_Batch(reader, [entry], [] if reader else [data]))

    @property
    def done(self) -> bool:
        return not self._batches

    def take(self) -> tuple[Entry, Source, Data | None] | None:
        """The next entry, with None for data if it cannot be had. None if it is yet to come."""
        for number in range(min(_READS_AHEAD, len(self._batches))):
            if (ahead := self._batches[number]).reader and not ahead.reading:
                ahead.reading = ahead.reader.read(ahead.entries.copy())
        batch = self._batches[0]
        if batch.reading and not batch.data:
            if not batch.reading.done():
                return None
            lost: list[Data | None] = [None]
            batch.data = lost if batch.reading.cancelled() else batch.reading.result()
        if len(batch.entries) == 1:
            self._batches.popleft()
        source = batch.reader.source if batch.reader else "memory"
        return batch.entries.pop(0), source, batch.data.pop(0)

    def cancel(self) -> None:
        for batch in self._batches:
            if batch.reading:
                batch.reading.cancel()
