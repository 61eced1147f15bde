"""Whether to pull a prefix from a peer or to compute it, by how long each has taken."""

import math

from cluster.protocol.prefix import BLOCK_TOKENS
from worker.pace import Pace

_DECAY = 0.8
_LEAST_COMPUTED = 2 * BLOCK_TOKENS  # The time for fewer is that of a step, whatever they are.
_PROBE_EVERY = 16


class TransferRates:
    def __init__(self) -> None:
        self._compute, self._offer, self._pull = (Pace(kept=_DECAY) for _ in range(3))
        self._since_pull = 0

    def computed(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_COMPUTED:
            self._compute.record(seconds, tokens)

    def pulled(self, tokens: int, offer_s: float, pull_s: float) -> None:
        self._offer.record(offer_s, 1)  # It takes as long for any number of tokens.
        self._pull.record(pull_s, tokens)
        self._since_pull = 0

    def least_tokens(self) -> float:
        """The fewest that are worth a pull, for a request that could have one."""
        self._since_pull += 1
        compute, pull = self._compute.seconds_per_token, self._pull.seconds_per_token
        # Without a probe now and then, one slow pull would be the last.
        if compute is None or pull is None or self._since_pull % _PROBE_EVERY == 0:
            return 0
        return (
            (self._offer.seconds_per_token or 0) / (compute - pull) if pull < compute else math.inf
        )
