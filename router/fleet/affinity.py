"""Chooses the replica that most likely has a prompt's prefix in its cache."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from router.fleet.routing import Routing, stable_hash

MAX_BLOCKS = 65_536  # About two million tokens, in 20 MB.
# A prefix that this many conversations share, such as a system prompt, is worth a copy on every
# replica. It stops attracting requests, so that they do not pile onto one.
HOT_AFTER_CONVERSATIONS = 3


class _Block(NamedTuple):
    replica: str
    affinity_key: int
    conversations: int


class Affinity:
    """Each conversation has a preferred replica, found by hashing, on which all routers agree.

    A router also remembers where it sent each prefix. That follows a conversation that had to go
    elsewhere, and brings a second question about a long document to the first one's replica.
    """

    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self._blocks: OrderedDict[int, _Block] = OrderedDict()
        self._max_blocks = max_blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def place(self, routing: Routing, candidates: Sequence[str]) -> str:
        replica = self._holder(routing.blocks)
        if replica is None or replica not in candidates:
            # Rendezvous hashing: a replica that comes or goes moves only its own conversations.
            key = routing.rendezvous_key
            replica = max(candidates, key=lambda candidate: _mixed(stable_hash(candidate) ^ key))
        self._remember(routing, replica)
        return replica

    def _holder(self, keys: Sequence[int]) -> str | None:
        for key in reversed(keys):
            if block := self._blocks.get(key):
                return block.replica if block.conversations < HOT_AFTER_CONVERSATIONS else None
        return None

    def _remember(self, routing: Routing, replica: str) -> None:
        ours = routing.affinity_key
        # Backwards, so that a prefix is forgotten from its end.
        for key in reversed(routing.blocks):
            known = self._blocks.pop(key, None)
            conversations = known.conversations + (known.affinity_key != ours) if known else 1
            self._blocks[key] = _Block(replica, ours, conversations)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)


def _mixed(number: int) -> int:
    """Python's hash of a tuple is nearly linear, and would favour some replicas over others."""
    number = number * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return (number ^ number >> 32) * 0xD6E8FEB86659FD93 & 0xFFFFFFFFFFFFFFFF
