"""Request and token rates that hold across routers."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cluster.control.peer_sync import Rate
from cluster.errors import RateLimitError
from router.tenants.keys import Key


@dataclass(slots=True)
class _Bucket:
    """Holds a minute's worth. It can run into debt: an answer's length is known only at its end."""

    per_minute: float
    owed: float
    time: float

    def drain(self, now: float) -> None:
        self.owed = max(0.0, self.owed - (now - self.time) * self.per_minute / 60)
        self.time = now


class Rates:
    """Each router keeps every bucket, and learns from the coordinator what the others spent.

    Until it has, it assumes that each of them spends as much as it does. So when the coordinator
    is down, a router allows its own part of the rate.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[Rate, _Bucket] = {}
        self._unreported: Counter[Rate] = Counter()
        self._peers = 0

    def admit(self, key: Key) -> None:
        """Count one request, or refuse it."""
        for unit, limit in ("requests", key.requests_per_minute), ("tokens", key.tokens_per_minute):
            if limit is None:
                continue
            owed = self._bucket(Rate(key.digest, unit, limit)).owed
            if (excess := owed + min(1, limit) - limit) > 0:
                message = f"This API key is past its {limit:g} {unit} a minute."
                raise RateLimitError(message, retry_after_s=excess * 60 / limit)
        if key.requests_per_minute:
            self._spend(Rate(key.digest, "requests", key.requests_per_minute), 1)

    def spend_tokens(self, key: Key, tokens: int) -> None:
        if key.tokens_per_minute:
            self._spend(Rate(key.digest, "tokens", key.tokens_per_minute), tokens)

    def take_report(self) -> Mapping[Rate, int]:
        # A bucket that owes nothing is as a new one, so a removed key leaves none behind.
        self._buckets = {r: b for r, b in self._buckets.items() if self._bucket(r).owed}
        report, self._unreported = self._unreported, Counter()
        return report

    def settle(self, ours: Mapping[Rate, int], theirs: Mapping[Rate, int], peers: int) -> None:
        """Replace what was assumed of the others, for the report `ours`, with what they spent."""
        for rate in ours.keys() | theirs.keys():
            bucket = self._bucket(rate)
            correction = theirs.get(rate, 0) - ours.get(rate, 0) * self._peers
            bucket.owed = max(0.0, bucket.owed + correction)
        self._peers = peers

    def _spend(self, rate: Rate, amount: int) -> None:
        self._bucket(rate).owed += amount * (1 + self._peers)
        self._unreported[rate] += amount

    def _bucket(self, rate: Rate) -> _Bucket:
        now = self._clock()
        bucket = self._buckets.setdefault(rate, _Bucket(rate.per_minute, 0.0, now))
        bucket.drain(now)
        return bucket
