"""The filters that cut a distribution down: min-p, top-k, top-p, tail-free and typical.

They work on weights, which are probabilities scaled so that the likeliest token's is 1. Each
selects the few tokens that can matter before it sorts, and keeps all that tie at its boundary.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.engine import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_FEW = 256
_NEGLIGIBLE = 1e-7  # Beside a weight of 1, float32 cannot tell it from 0.


def filtered(logs: Floats, sampling: Sampling) -> Floats:
    """From the logs of the weights, which it may overwrite, to the weights that are kept."""
    ids = None
    # These two need no weights, which spares most of the exponentials.
    floor = math.log(sampling.min_p) if sampling.min_p else -math.inf
    if sampling.top_k:
        floor = max(floor, kth_best(logs, sampling.top_k))
    if floor > -math.inf:
        ids = np.flatnonzero(logs >= floor)
    kept = np.exp(logs, out=logs) if ids is None else np.exp(logs[ids])
    for cut, share in (
        (_top_p, sampling.top_p),
        (_tail_free, sampling.tfs_z),
        (_typical, sampling.typical_p),
    ):
        if share < 1:
            places = cut(kept, share)
            ids, kept = places if ids is None else ids[places], kept[places]
    if ids is None:
        return kept
    logs.fill(0)
    logs[ids] = kept
    return logs


def kth_best(values: Floats, k: int) -> float:
    rank = max(len(values) - k, 0)
    return float(np.partition(values, rank)[rank])


def _top_p(weights: Floats, share: float) -> Ids:
    total = float(weights.sum())
    # Most often a few tokens hold the share. Those below the second bound never have a part in
    # it: all of them together weigh less than what is dropped.
    for rivals in _FEW, len(weights):
        ids = np.flatnonzero(weights >= min((1 - share) * total / rivals, 1))
        heavy = weights[ids]
        if heavy.sum() >= share * total:
            break
    ranked = np.sort(heavy)[::-1]
    return ids[np.flatnonzero(heavy >= ranked[_reaching(ranked, share * total)])]


def _tail_free(weights: Floats, share: float) -> Ids:
    """The tail begins where the ranked weights have done `share` of all their bending."""
    ranked = np.sort(weights.compress(weights >= _NEGLIGIBLE))[::-1]
    # The curve bends for the last time where it comes down to the negligible weights.
    curve = np.append(ranked, np.zeros(min(2, len(weights) - len(ranked))))
    bent = np.abs(np.diff(curve, 2)).cumsum()
    if not bent.any():
        return np.arange(len(weights))
    count = int(bent.searchsorted(share * bent[-1], "right"))
    return np.flatnonzero(weights >= ranked[max(count, 1) - 1])


def _typical(weights: Floats, share: float) -> Ids:
    """The tokens whose surprise is nearest to the entropy, until they hold `share` of the mass."""
    total = float(weights.sum())
    logs = np.log(np.maximum(weights, np.finfo(np.float32).tiny))
    distances = np.abs(logs - float((weights * logs).sum()) / total)
    for radius in 2 ** np.arange(8, dtype=np.float32):  # The last takes in every token.
        ids = np.flatnonzero(distances <= radius)
        if weights[ids].sum() > share * total:
            break
    nearest = ids[distances[ids].argsort()]
    last = nearest[_reaching(weights[nearest], share * total)]
    return ids[np.flatnonzero(distances[ids] <= distances[last])]


def _reaching(weights: Floats, mass: float) -> int:
    """The first place at which the running sum reaches `mass`, or else the last."""
    return min(int(weights.cumsum(dtype=np.float64).searchsorted(mass)), len(weights) - 1)
