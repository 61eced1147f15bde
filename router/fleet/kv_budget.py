"""Whether a replica's KV cache has room for a sequence, as far as one router can tell."""

import math
from bisect import bisect_left
from collections import Counter

from cluster.protocol.prefix import BLOCK_TOKENS
from cluster.protocol.replica import KvReport
from router.fleet.routing import Routing

# A replica reports each second. An older report came by a stream that nobody reads any more.
REPORT_LASTS_S = 3.0


class KvBudget:
    """One replica's last report, less what this router has sent that the report does not show."""

    def __init__(self) -> None:
        self._report: KvReport | None = None
        self._heard_at = -math.inf
        self._holders: Counter[int] = Counter()  # Of each block, among this router's sequences.
        self._unstarted: dict[Routing, int] = {}
        self.promised = 0  # Tokens, to the sequences that have not started.

    def left_after(self, routing: Routing, capacity: int, routers: int, now: float) -> int:
        """Below 0 if it does not fit. Other busy routers are taken to have promised as much."""
        free = capacity
        if self._report and now - self._heard_at < REPORT_LASTS_S:
            free = self._report.free_tokens
        return free - self.promised * routers - self._unshared(routing)

    def hear(self, report: KvReport, now: float) -> None:
        if self._report is None or report.serial > self._report.serial:
            self._report, self._heard_at = report, now

    def add(self, routing: Routing) -> None:
        if routing.kv_tokens:
            self._unstarted[routing] = tokens = self._unshared(routing)
            self.promised += tokens
            self._holders.update(routing.blocks)

    def start(self, routing: Routing) -> None:
        """From its first token on, the replica's reports count it."""
        self.promised -= self._unstarted.pop(routing, 0)

    def remove(self, routing: Routing) -> None:
        self.start(routing)
        for block in routing.blocks if routing.kv_tokens else ():
            if left := self._holders.pop(block) - 1:
                self._holders[block] = left

    def _unshared(self, routing: Routing) -> int:
        # A block's key stands for all before it, so those that are held come first.
        shared = bisect_left(routing.blocks, True, key=lambda block: block not in self._holders)
        return max(0, routing.kv_tokens - shared * BLOCK_TOKENS)
