"""Whether to pull a prefix from a peer or to compute it, by how long each has taken."""

import math

from cluster.protocol.prefix import BLOCK_TOKENS

_DECAY = 0.8
_LEAST_COMPUTED = 2 * BLOCK_TOKENS  # The time for fewer is that of a step, whatever they are.
_PROBE_EVERY = 16


class _Mean:
    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: int) -> None:
        self._seconds = self._seconds * _DECAY + seconds
        self._units = self._units * _DECAY + units

    @property
    def seconds_each(self) -> float | None:
        return self._seconds / self._units if self._units else None


class TransferRates:
    def __init__(self) -> None:
        self._compute, self._offer, self._pull = _Mean(), _Mean(), _Mean()
        self._since_pull = 0

    def computed(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_COMPUTED:
            self._compute.add(seconds, tokens)

    def pulled(self, tokens: int, offer_s: float, pull_s: float) -> None:
        self._offer.add(offer_s, 1)
        self._pull.add(pull_s, tokens)
        self._since_pull = 0

    def least_tokens(self) -> float:
        """The fewest that are worth a pull, for a request that could have one."""
        self._since_pull += 1
        compute, pull = self._compute.seconds_each, self._pull.seconds_each
        # Without a probe now and then, one slow pull would be the last.
        if compute is None or pull is None or self._since_pull % _PROBE_EVERY == 0:
            return 0
        return (self._offer.seconds_each or 0) / (compute - pull) if pull < compute else math.inf
