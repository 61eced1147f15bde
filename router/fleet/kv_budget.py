"""Whether a replica's KV cache has room for a sequence, as far as one router can tell."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from cluster.protocol.engine import KvReport, Request
from cluster.protocol.kv_cache import growth
from router.fleet.affinity import BLOCK_TOKENS, block_keys

# A replica reports each second. An older report came by a stream that nobody reads any more.
REPORT_LASTS_S = 3.0


@dataclass(frozen=True, eq=False, slots=True)
class KvNeed:
    tokens: int  # If it shares none.
    blocks: list[int]  # See `block_keys`.

    @classmethod
    def of(cls, request: Request) -> "KvNeed":
        blocks = list(block_keys(request))
        if not request.prompt or request.embed or request.inspection:  # These use no shared cache.
            return cls(0, blocks)
        done = len(request.generated)
        return cls(len(request.prompt) + done + growth(request.max_tokens - done), blocks)


class KvBudget:
    """One replica's last report, less what this router has sent that the report does not show."""

    def __init__(self) -> None:
        self._report: KvReport | None = None
        self._heard_at = -math.inf
        self._holders: Counter[int] = Counter()  # Of each block, among this router's sequences.
        self._unstarted: dict[KvNeed, int] = {}
        self.promised = 0  # Tokens, to the sequences that have not started.

    def left_after(self, need: KvNeed, capacity: int, routers: int, now: float) -> int:
        """Below 0 if it does not fit. Other busy routers are taken to have promised as much."""
        free = capacity
        if self._report and now - self._heard_at < REPORT_LASTS_S:
            free = self._report.free_tokens
        return free - self.promised * routers - self._unshared(need)

    def hear(self, report: KvReport, now: float) -> None:
        if self._report is None or report.serial > self._report.serial:
            self._report, self._heard_at = report, now

    def add(self, need: KvNeed) -> None:
        if need.tokens:
            self._unstarted[need] = tokens = self._unshared(need)
            self.promised += tokens
            self._holders.update(need.blocks)

    def start(self, need: KvNeed) -> None:
        """From its first token on, the replica's reports count it."""
        self.promised -= self._unstarted.pop(need, 0)

    def remove(self, need: KvNeed) -> None:
        self.start(need)
        for block in need.blocks if need.tokens else ():
            if left := self._holders.pop(block) - 1:
                self._holders[block] = left

    def _unshared(self, need: KvNeed) -> int:
        # A block's key stands for all before it, so those that are held come first.
        shared = bisect_left(need.blocks, True, key=lambda block: block not in self._holders)
        return max(0, need.tokens - shared * BLOCK_TOKENS)
