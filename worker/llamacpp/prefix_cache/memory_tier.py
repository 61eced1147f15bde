"""Entries in RAM, of which the least recently used go first."""

import threading
from collections import OrderedDict

from worker.llamacpp.prefix_cache.entry import Data, Entry

_INDEX_BYTES = 1024  # What an entry takes beside its data, which may be next to nothing.


class MemoryTier:
    """For any thread."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._data: OrderedDict[Entry, Data] = OrderedDict()
        self._children: dict[int, set[Entry]] = {}
        self._lock = threading.RLock()

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._data)

    def children(self, parent: int) -> set[Entry]:
        with self._lock:
            return set(self._children.get(parent, ()))

    def get(self, entry: Entry) -> Data | None:
        """This counts as a use."""
        with self._lock:
            if entry in self._data:
                self._data.move_to_end(entry)
            return self._data.get(entry)

    def put(self, entry: Entry, data: Data) -> None:
        size = len(data) + _INDEX_BYTES
        if size > self.capacity:
            return
        with self._lock:
            self.discard(entry)
            while self.used + size > self.capacity:
                self.discard(next(iter(self._data)))
            self._data[entry] = data
            self._children.setdefault(entry.parent, set()).add(entry)
            self.used += size

    def discard(self, entry: Entry) -> None:
        with self._lock:
            if (data := self._data.pop(entry, None)) is None:
                return
            self.used -= len(data) + _INDEX_BYTES
            self._children[entry.parent].remove(entry)
            if not self._children[entry.parent]:
                del self._children[entry.parent]
