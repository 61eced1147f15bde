"""The embeddings of the chunks that were used last."""

import threading
from collections import OrderedDict

from worker.llamacpp.sampling.sampler import Floats

CACHE_BYTES = 128 * 2**20

Encoded = dict[int, Floats]  # By the id that stands for each span among a sequence's tokens.


class EmbeddingCache:
    """For any thread. A running sequence keeps its embeddings, whatever is dropped here."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._room = capacity
        self._entries: OrderedDict[str, Encoded] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def get(self, key: str) -> Encoded | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, encoded: Encoded) -> None:
        """The key must be new. The newest entry stays even if it is too large by itself."""
        with self._lock:
            self._entries[key] = encoded
            self._room -= _size(encoded)
            while self._room < 0 and len(self._entries) > 1:
                self._room += _size(self._entries.popitem(last=False)[1])


def _size(encoded: Encoded) -> int:
    return sum(rows.nbytes for rows in encoded.values())
