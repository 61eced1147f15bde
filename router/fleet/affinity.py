"""Chooses the replica that has the most of a prompt's prefix in its cache."""

import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cluster.control.cache_directory import CacheIndex
from cluster.protocol.kv_cache import Tier
from router.fleet.routing import Routing, stable_hash

MAX_BLOCKS = 65_536  # About four million tokens, in 20 MB.
# A prefix that this many conversations share, such as a system prompt, is worth a copy on every
# replica. It stops attracting requests, so that they do not pile onto one.
HOT_AFTER_CONVERSATIONS = 3
UNREPORTED_S = 5.0  # By then a replica's reports show what was sent to it.


class Holding(NamedTuple):
    """How much of a prompt a replica has. More compares higher, and then a nearer tier."""

    blocks: int = 0
    nearness: int = 0
    reported: bool = True  # If not, it was sent there just now, and may not be computed yet.


class _Block(NamedTuple):
    replica: str
    affinity_key: int
    conversations: int
    sent_at: float


class Affinity:
    """Replicas report their caches. Among equals, a hash on which all routers agree decides.

    A router also remembers where it sent each prefix. That covers the seconds until the next
    report, and a replica that makes none.
    """

    def __init__(
        self, max_blocks: int = MAX_BLOCKS, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.reports: Mapping[str, CacheIndex] = {}  # By replica.
        self._blocks: OrderedDict[int, _Block] = OrderedDict()
        self._max_blocks = max_blocks
        self._clock = clock

    def __len__(self) -> int:
        return len(self._blocks)

    def holdings(self, routing: Routing) -> dict[str, Holding]:
        keys, holdings = routing.blocks, {}
        for replica, report in self.reports.items():
            # A key stands for all before it, so those that are held come first.
            if count := bisect_left(keys, True, key=lambda key: key not in report.blocks):
                holdings[replica] = Holding(count, -report.blocks.get(keys[count - 1], Tier.DISK))
        if count := bisect_left(keys, True, key=lambda key: key not in self._blocks):
            sent = self._blocks[keys[count - 1]]
            silent = sent.replica not in self.reports or not self.reports[sent.replica].serial
            if silent or self._clock() - sent.sent_at < UNREPORTED_S:
                guess = Holding(count, reported=silent)
                holdings[sent.replica] = max(holdings.get(sent.replica, guess), guess)
        return holdings

    def place(
        self,
        routing: Routing,
        candidates: Sequence[str],
        holdings: Mapping[str, Holding] | None = None,
    ) -> str:
        holdings = self.holdings(routing) if holdings is None else holdings
        held = {replica: holdings[replica][:2] for replica in holdings if replica in candidates}
        if held and not self._is_hot(routing.blocks[(most := max(held.values()))[0] - 1]):
            candidates = [replica for replica in held if held[replica] == most]
        # Rendezvous hashing: a replica that comes or goes moves only its own conversations.
        key = routing.rendezvous_key
        replica = max(candidates, key=lambda candidate: _mixed(stable_hash(candidate) ^ key))
        self._remember(routing, replica)
        return replica

    def _is_hot(self, key: int) -> bool:
        return key in self._blocks and self._blocks[key].conversations >= HOT_AFTER_CONVERSATIONS

    def _remember(self, routing: Routing, replica: str) -> None:
        ours, now = routing.affinity_key, self._clock()
        # Backwards, so that a prefix is forgotten from its end.
        for key in reversed(routing.blocks):
            known = self._blocks.pop(key, None)
            conversations = known.conversations + (known.affinity_key != ours) if known else 1
            self._blocks[key] = _Block(replica, ours, conversations, now)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)


def _mixed(number: int) -> int:
    """Python's hash of a tuple is nearly linear, and would favour some replicas over others."""
    number = number * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return (number ^ number >> 32) * 0xD6E8FEB86659FD93 & 0xFFFFFFFFFFFFFFFF
