"""One router's part of one pool: how many sequences it may run there, and on which replica."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from cluster.contract import EngineInfo, Request
from router.fleet.affinity import Affinity
from router.fleet.pool import Pool, Replica

# A replica that broke a stream is passed over for this long: the time Serve needs to notice.
SHUN_S = 10.0
# For the sake of its cache, a replica may carry this many times the mean load, plus a few.
IMBALANCE, SLACK = 1.25, 3
# In a full pool, the one free slot is seldom where a conversation's cache is. A prompt this long
# does better to wait in its own replica's queue, which may hold half as many as it runs.
WORTH_WAITING_TOKENS = 256


def share_of(slots: int, other_demands: Sequence[int]) -> int:
    """The slots that one router may fill: all that the others leave, or else an equal part."""
    left, claimants = slots, len(other_demands) + 1
    for demand in sorted(other_demands):
        if demand * claimants > left:
            break
        left, claimants = left - demand, claimants - 1
    return math.ceil(left / claimants)


class Seats:
    def __init__(self, pool: Pool, lineage: str, vocabulary: str) -> None:
        self.pool = pool
        self.other_demands: Sequence[int] = ()
        self.info: EngineInfo | None = None  # Kept while the pool sleeps.
        self._lineage = lineage
        self._vocabulary = vocabulary
        self._mismatch: str | None = None
        self._replicas: list[Replica] = []
        self._held: Counter[str] = Counter()
        self._shunned: dict[str, float] = {}
        self._affinity = Affinity()
        self.refresh()

    def refresh(self) -> None:
        ours = [replica for replica in self.pool.replicas if replica.lineage == self._lineage]
        self._replicas = [r for r in ours if r.info.vocabulary == self._vocabulary]
        self._mismatch = None
        if self._replicas:
            self.info = min((r.info for r in self._replicas), key=lambda i: i.context_length)
        elif ours:
            self._mismatch = (
                f"The engine's vocabulary ({ours[0].info.vocabulary}) differs from the router's "
                f"({self._vocabulary}). Give the model and its pool sources of the same model."
            )

    @property
    def failure(self) -> str | None:
        return None if self._replicas else self._mismatch or self.pool.failure

    @property
    def serving(self) -> list[Replica]:
        if not self._shunned:
            return self._replicas
        now = time.monotonic()
        self._shunned = {replica: end for replica, end in self._shunned.items() if end > now}
        return [replica for replica in self._replicas if replica.id not in self._shunned]

    def has_room(self) -> bool:
        serving = self.serving
        return self._held_on(serving) < self._share(serving)

    def take(self, request: Request, may_wait: bool = True) -> str:
        serving, held = self.serving, self._held
        slots = self._share(serving) / len(serving)
        if may_wait and len(request.prompt) >= WORTH_WAITING_TOKENS:
            slots += slots // 2
        limit = min(
            slots,
            self._held_on(serving) / len(serving) * IMBALANCE + SLACK,
        )
        candidates = [replica.id for replica in serving if held.get(replica.id, 0) < limit]
        replica = self._affinity.place(request, candidates)
        held[replica] += 1
        return replica

    def release(self, replica: str) -> None:
        self._held[replica] -= 1
        if not self._held[replica]:
            del self._held[replica]

    def shun(self, replica: str) -> None:
        self._shunned[replica] = time.monotonic() + SHUN_S

    def _share(self, serving: list[Replica]) -> int:
        return share_of(sum([replica.slots for replica in serving]), self.other_demands)

    def _held_on(self, serving: list[Replica]) -> int:
        # Streams on a replica that drains take no room from the others.
        return sum([self._held.get(replica.id, 0) for replica in serving])
