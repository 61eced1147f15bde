"""Mirostat (Basu et al., 2021): a cut that moves, to hold the output's surprise at a target."""

import math

import numpy as np

from cluster.protocol.engine import Sampling
from worker.llamacpp.kernels.sampling import Floats, weigh
from worker.llamacpp.sampling.filters import check_best

_FITTED = 100  # How many of the likeliest tokens version 1 fits Zipf's law to.


class Mirostat:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._mu = 2 * sampling.mirostat_tau  # The most surprise to allow, in bits.

    def filtered(self, scores: Floats) -> Floats:
        """In place of `filters.filtered`."""
        weights, best = weigh(scores, self._sampling.temperature)
        check_best(best)
        if self._sampling.mirostat == 1:
            rank = max(len(weights) - self._k(weights), 0)
            floor = float(np.partition(weights, rank)[rank])
        else:
            floor = min(float(weights.sum()) * 2 ** -max(self._mu, 0), 1)
        weights *= weights >= floor
        return weights

    def observe(self, probability: float) -> None:
        """Take the chosen token's probability among the survivors."""
        error = -math.log2(probability) - self._sampling.mirostat_tau
        self._mu -= self._sampling.mirostat_eta * error

    def _k(self, weights: Floats) -> int:
        """The top-k that would give a surprise of mu, if the weights followed Zipf's law."""
        size, fitted = len(weights), min(len(weights), _FITTED)
        best = np.sort(np.partition(weights, -fitted)[-fitted:])[::-1]
        drops = -np.diff(np.log(best[best > 0], dtype=np.float64))
        if not drops.any():
            return size
        strides = np.diff(np.log(np.arange(1, len(drops) + 2)))
        exponent = float(strides @ drops / (strides @ strides))
        excess, log_size = exponent - 1, math.log(size)
        scale = excess / -math.expm1(-excess * log_size) if excess else 1 / log_size
        # In logs, because mu grows without bound over text that holds no surprise.
        log_k = (math.log(scale) + self._mu * math.log(2)) / exponent
        return size if log_k >= log_size else max(int(math.exp(log_k)), 1)
