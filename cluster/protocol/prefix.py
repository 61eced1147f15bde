"""Keys for the prefixes of a request, on which routers, replicas and cache files all agree."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable

from cluster.protocol.engine import GenerateRequest

BLOCK_TOKENS = 64


class PrefixKeys:
    """`keys[n]` stands for the salt, the adapter, and all ids and media before `ends[n]`.

    So `keys[0]` stands for no tokens, and each later one for one more block. A block is
    `BLOCK_TOKENS` long, or a multiple of it where it would end inside a placeholder of media.
    """

    def __init__(self, request: GenerateRequest) -> None:
        self._ids = array("q")
        self._media = [(each.start, each.end, each.media.digest) for each in request.media]
        self.ends = [0]
        self.keys = [_digest(ascii((request.cache_salt, request.adapter)).encode())]
        self.extend((*request.prompt, *request.generated))

    def __len__(self) -> int:
        return len(self._ids)

    def extend(self, ids: Iterable[int]) -> None:
        first = (len(self._ids) // BLOCK_TOKENS + 1) * BLOCK_TOKENS
        self._ids.extend(ids)
        for end in range(first, len(self._ids) + 1, BLOCK_TOKENS):
            if not any(start < end < stop for start, stop, _ in self._media):
                self.keys.append(self.key(end))
                self.ends.append(end)

    def block(self, length: int) -> int:
        """The number of the block that has the last of the first `length` ids."""
        return bisect_right(self.ends, length - 1) - 1

    def key(self, length: int) -> int:
        """Of the first `length` ids, whether or not a block ends there."""
        block = self.block(length)
        start = self.ends[block]
        media = [each for each in self._media if start <= each[0] < length]
        head = f"{self.keys[block]} {media}\n"
        return _digest(head.encode() + self._ids[start:length].tobytes())


def _digest(data: bytes) -> int:
    """A collision would give a request another's cache, so the hash is a cryptographic one."""
    return int.from_bytes(hashlib.sha256(data).digest()[:16])
