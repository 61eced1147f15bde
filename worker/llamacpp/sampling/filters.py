"""The filters that cut a distribution down: min-p, top-k, top-p, tail-free and typical.

They work on weights, which are probabilities scaled so that the likeliest token's is 1. Each
selects the few tokens that can matter before it sorts, and keeps all that tie at its boundary.
The first three, which nearly every request uses, are in `kernels/src/sampling.cpp`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cluster.errors import EngineError
from cluster.protocol.engine import Sampling
from worker.llamacpp.kernels.sampling import Floats, weigh

Ids = NDArray[np.intp]

_NEGLIGIBLE = 1e-7  # Beside a weight of 1, float32 cannot tell it from 0.


def filtered(scores: Floats, sampling: Sampling) -> Floats:
    """Each token's weight at the request's temperature, or 0 if it is cut."""
    weights, best = weigh(
        scores, sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p
    )
    check_best(best)
    is_whole = not (sampling.min_p or sampling.top_k or sampling.top_p < 1)
    for cut, share in (_tail_free, sampling.tfs_z), (_typical, sampling.typical_p):
        if share < 1:
            ids = np.arange(len(weights)) if is_whole else np.flatnonzero(weights)
            ids, is_whole = ids[cut(weights[ids], share)], False
            kept = weights[ids]
            weights.fill(0)
            weights[ids] = kept
    return weights


def check_best(score: float) -> None:
    if not math.isfinite(score):
        raise EngineError(
            f"No token can be sampled, as the best score is {score}: "
            "check the penalties, the logit bias and the model's file."
        )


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
