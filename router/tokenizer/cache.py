"""Remembers the ids of a prompt's stretches, so that a conversation's history is encoded once."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

MAX_BYTES = 16 * 1024 * 1024  # About three million tokens.
_ENTRY_BYTES = 384  # What an entry takes besides its ids.

_Key = tuple[str, bytes]


class IdCache:
    """The longest unused goes first. A text is found only under the salt that it came with."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: OrderedDict[_Key, array[int]] = OrderedDict()
        self._room = max_bytes
        self._lock = threading.Lock()

    def encoded(
        self, texts: Sequence[str], salt: str, encode: Callable[[list[str]], list[list[int]]]
    ) -> list[Sequence[int]]:
        """The ids of each text. `encode` gets all that are new in one call, outside the lock."""
        keys = [(salt, hashlib.sha256(text.encode()).digest()) for text in texts]
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
        if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
            for key, ids in zip(new, encode(list(new.values())), strict=True):
                found[key] = array("I", ids)
        with self._lock:
            for key, kept in found.items():
                self._keep(key, kept)
        return [found[key] for key in keys]

    def _keep(self, key: _Key, ids: "array[int]") -> None:
        if key not in self._entries:
            self._entries[key] = ids
            self._room -= _size(ids)
        self._entries.move_to_end(key)
        while self._room < 0:
            self._room += _size(self._entries.popitem(last=False)[1])


def _size(ids: "array[int]") -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)
