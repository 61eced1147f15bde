"""What a request may ask to see of a model's work, and what comes back for each token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Output = Literal[
    "logits", "scores", "score", "confidence", "random", "loss", "attention", "hidden_states"
]
Values = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Inspection:
    outputs: frozenset[Output]
    targets: tuple[int, ...] = ()  # Fed in place of the sampled tokens. Its end ends the sequence.
    top: int | None = None  # Of each row over the vocabulary, keep only the best few.
    layers: tuple[int, ...] | None = None  # None is all.
    heads: tuple[int, ...] | None = None
    hidden_states_as: Literal["embedding", "logits", "softmax", "all"] = "embedding"


@dataclass(frozen=True, slots=True)
class Row:
    """A value for each token id, or for the best `ids`, best first."""

    values: Values
    ids: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Insight:
    """What the step that gave one token computed. Only what was asked for is set."""

    logits: Row | None = None
    scores: Row | None = None
    score: float | None = None
    confidence: float | None = None
    random: float | None = None
    loss: float | None = None
    attention: Values | None = field(default=None, repr=False)  # [layer][head][position]
    hidden_states: tuple[Values | Row | Mapping[str, Values], ...] = ()  # By layer.
