"""How long tokens have lately taken."""

import math
import time


class Pace:
    def __init__(self, lasts_s: float = math.inf, kept: float = 0.9) -> None:
        """At each new measurement, the earlier ones keep the part `kept` of their weight."""
        self._kept = kept
        self._lasts_s = lasts_s
        self._seconds = self._tokens = 0.0
        self._recorded = -math.inf

    @property
    def seconds_per_token(self) -> float | None:
        return self._seconds / self._tokens if self._tokens and self._is_fresh() else None

    def record(self, seconds: float, tokens: int) -> None:
        kept = self._kept if self._is_fresh() else 0
        self._seconds, self._tokens = self._seconds * kept + seconds, self._tokens * kept + tokens
        self._recorded = time.monotonic()

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._recorded < self._lasts_s
