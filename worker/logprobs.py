"""A position's log-probabilities, from its raw logits."""

import math

import numpy as np

from cluster.protocol.engine import Logprobs
from cluster.protocol.inspection import Values


def logprobs_of(logits: Values, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    normalizer = math.log(np.exp(shifted).sum())
    top: list[int] = []
    if count := min(alternatives, len(logits)):
        ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
    return Logprobs(
        float(shifted[token]) - normalizer,
        tuple((each, float(shifted[each]) - normalizer) for each in top),
    )
