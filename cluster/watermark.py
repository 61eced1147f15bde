"""The watermark of Kirchenbauer et al. (2023) with TGI's settings, and its detector.

Each token makes half of the vocabulary green for the next, and the sampler favours that half. The
halves are those that TGI draws on a CPU.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cluster.errors import RequestError

BIAS = 2.0  # Added to each green token's logit.
_KEY = 15485863
_THRESHOLD = 4.0  # Text with no watermark passes it about 3 times in 100,000.


@dataclass(frozen=True, slots=True)
class Detection:
    scored: int
    green: int
    z_score: float  # By how many standard deviations `green` exceeds chance.

    @property
    def p_value(self) -> float:
        """The chance of so many green tokens without a watermark."""
        return math.erfc(self.z_score / math.sqrt(2)) / 2

    @property
    def watermarked(self) -> bool:
        return self.z_score > _THRESHOLD


def detect(ids: Sequence[int], vocabulary_size: int) -> Detection:
    """Test a text's token ids. `vocabulary_size` is the number of the model's logits."""
    if len(ids) < 2:
        raise RequestError("A watermark lies in pairs of tokens: give two or more.", "ids")
    if not 0 <= min(ids) <= max(ids) < vocabulary_size:
        raise RequestError(f"A token id is not from 0 to {vocabulary_size - 1}.", "ids")
    # A pair counts once, or a text that repeats one green phrase would pass for marked.
    followers = defaultdict(set)
    for previous, token in pairwise(ids):
        followers[int(previous)].add(token)
    scored = sum(map(len, followers.values()))
    green = sum(
        int(green_list(previous, vocabulary_size)[list(tokens)].sum())
        for previous, tokens in followers.items()
    )
    share = vocabulary_size // 2 / vocabulary_size
    deviation = math.sqrt(scored * share * (1 - share))
    return Detection(scored, green, (green - scored * share) / deviation)


def green_list(previous: int, vocabulary_size: int) -> NDArray[np.bool_]:
    """For each id, whether it is in the first half of the shuffle that `previous` seeds.

    The shuffle is `torch.randperm`'s: step i swaps place i with a place from i on, which a Mersenne
    Twister picks. Making the swaps one by one would take as long as a forward pass. But a place in
    the second half ends up with what its last swap brought, from a place that got it in the same
    way, so following those links back finds every id that is not green.
    """
    half = vocabulary_size // 2
    steps = np.arange(half, dtype=np.uint32)
    twister = np.random.RandomState(_KEY * previous % 2**32)
    picks = steps + twister.randint(2**32, size=half, dtype=np.uint32) % (vocabulary_size - steps)
    source = np.arange(vocabulary_size)
    source[picks] = steps  # Of several swaps with one place, the last stays.
    red = source[half:]
    while not np.array_equal(earlier := source[red], red):
        red = earlier
    green = np.ones(vocabulary_size, np.bool_)
    green[red] = False
    return green
