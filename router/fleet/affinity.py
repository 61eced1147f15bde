"""Chooses the replica that most likely has a prompt's prefix in its cache."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from cluster.protocol.engine import Request

BLOCK_TOKENS = 32
MAX_BLOCKS = 65_536  # About two million tokens, in 20 MB.
# A prefix that this many conversations share, such as a system prompt, is worth a copy on every
# replica. It stops attracting requests, so that they do not pile onto one.
HOT_AFTER_AFFINITY_KEYS = 3


class _Block(NamedTuple):
    replica: str
    affinity_key: int
    affinity_keys: int


class Affinity:
    """Each conversation has a home, found by hashing, on which all routers agree.

    A router also remembers where it sent each prefix. That follows a conversation that had to
    leave its home, and brings a second question about a long document to the first one's replica.
    """

    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self._blocks: OrderedDict[int, _Block] = OrderedDict()
        self._max_blocks = max_blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def place(self, request: Request, candidates: Sequence[str], keys: Sequence[int] = ()) -> str:
        """`keys` are the request's `block_keys`, from a caller that has them already."""
        keys = keys or list(block_keys(request))
        replica = self._holder(keys)
        if replica is None or replica not in candidates:
            # Rendezvous hashing: a replica that comes or goes moves only its own conversations.
            affinity_key = _rendezvous_key(request)
            replica = max(
                candidates, key=lambda candidate: _mixed(_number(candidate) ^ affinity_key)
            )
        self._remember(keys, replica, request.affinity_key)
        return replica

    def _holder(self, keys: Sequence[int]) -> str | None:
        for key in reversed(keys):
            if block := self._blocks.get(key):
                return block.replica if block.affinity_keys < HOT_AFTER_AFFINITY_KEYS else None
        return None

    def _remember(self, keys: Sequence[int], replica: str, affinity_key: int) -> None:
        # Backwards, so that a prefix is forgotten from its end.
        for key in reversed(keys):
            known = self._blocks.pop(key, None)
            affinity_keys = (
                known.affinity_keys + (known.affinity_key != affinity_key) if known else 1
            )
            self._blocks[key] = _Block(replica, affinity_key, affinity_keys)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)


def block_keys(request: Request) -> Iterator[int]:
    """A key for each whole block, which stands for all tokens up to its end."""
    key = hash((_number(request.cache_salt), request.adapter))
    media: dict[int, list[str]] = {}
    for placed in request.media:
        media.setdefault(placed.start // BLOCK_TOKENS, []).append(placed.media.digest)
    for block, end in enumerate(range(BLOCK_TOKENS, len(request.prompt) + 1, BLOCK_TOKENS)):
        key = hash((key, request.prompt[end - BLOCK_TOKENS : end], *media.get(block, ())))
        yield key


def _rendezvous_key(request: Request) -> int:
    """An adapter's requests rank the replicas alike, so that no more load it than must."""
    if request.adapter:
        return _number(request.adapter.source)
    return hash((request.affinity_key, _number(request.cache_salt)))


def _mixed(number: int) -> int:
    """Python's hash of a tuple is nearly linear, and would favour some replicas over others."""
    number = number * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return (number ^ number >> 32) * 0xD6E8FEB86659FD93 & 0xFFFFFFFFFFFFFFFF


@lru_cache(maxsize=16_384)
def _number(name: str) -> int:
    """Python's hash of a string differs between processes, and that of a number does not."""
    return zlib.crc32(name.encode())
