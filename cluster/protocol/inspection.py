"""What a request may ask to see of a model's work, and how a row of logits gives it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Output = Literal[
    "logits", "scores", "score", "confidence", "random", "loss", "attention", "hidden_states"
]
HiddenForm = Literal["embedding", "logits", "softmax", "all"]
Values = NDArray[np.float32]

GREEDY_BELOW = 1e-5  # Dividing by a lower temperature could overflow, and would pick the same.


@dataclass(frozen=True, slots=True)
class Inspection:
    outputs: frozenset[Output]
    # Fed in place of the sampled tokens, from the output's first on. Its end ends the sequence.
    targets: tuple[int, ...] = ()
    top: int | None = None  # Of each row over the vocabulary, keep only the best few.
    layers: tuple[int, ...] | None = None  # None is all.
    heads: tuple[int, ...] | None = None
    hidden_states_as: HiddenForm = "embedding"
    max_bytes: float = math.inf  # Of the reply: see `cluster.protocol.inspection_limits`.

    @property
    def looks_inside(self) -> bool:
        """Whether it needs more than the final logits."""
        return not self.outputs.isdisjoint(("attention", "hidden_states"))

    @property
    def uses_lens(self) -> bool:
        return "hidden_states" in self.outputs and self.hidden_states_as in ("logits", "softmax")


@dataclass(frozen=True, slots=True)
class Row:
    """A value for each token id, or for the best `ids`, best first."""

    values: Values
    ids: tuple[int, ...] | None = None


HiddenState = Values | Row | Mapping[str, Values]


@dataclass(frozen=True, slots=True)
class TokenInspection:
    """What the step that gave one token computed. Only what was asked for is set."""

    logits: Row | None = None
    scores: Row | None = None
    score: float | None = None
    confidence: float | None = None
    random: float | None = None
    loss: float | None = None
    attention: Values | None = field(default=None, repr=False)  # [layer][head][position]
    hidden_states: tuple[HiddenState, ...] = ()  # By layer.


def inspect_token(
    inspection: Inspection,
    logits: Values,
    token: int,
    temperature: float,
    draw: float | None = None,
) -> TokenInspection:
    """All that follows from a step's raw logits. It keeps no view of them."""
    asked, top = inspection.outputs, inspection.top
    scores = softmax(logits, temperature)
    return TokenInspection(
        logits=_row(logits, logits, top) if "logits" in asked else None,
        scores=_row(scores, logits, top) if "scores" in asked else None,
        score=float(scores[token]) if "score" in asked else None,
        confidence=confidence(logits, temperature) if "confidence" in asked else None,
        random=draw if "random" in asked else None,
        loss=cross_entropy(logits, token) if "loss" in asked else None,
    )


def lens_row(inspection: Inspection, logits: Values, temperature: float) -> Row:
    """A layer's entry in the logit lens, from its state as the output head reads it."""
    values = softmax(logits, temperature) if inspection.hidden_states_as == "softmax" else logits
    return _row(values, logits, inspection.top)


def softmax(logits: Values, temperature: float) -> Values:
    """At the temperature, or at 1 for a greedy one."""
    weights = np.exp(_shifted(logits, temperature))
    weights /= weights.sum()
    return weights


def confidence(logits: Values, temperature: float) -> float:
    """1 - entropy(softmax) / ln(vocabulary size)."""
    # A token that cannot occur adds nothing to the entropy, but 0 * -inf is NaN.
    shifted = np.maximum(_shifted(logits, temperature), -1e4)
    weights = np.exp(shifted)
    total = float(weights.sum())
    entropy = math.log(total) - float((weights * shifted).sum()) / total
    return min(max(1 - entropy / math.log(len(logits)), 0.0), 1.0)


def cross_entropy(logits: Values, token: int) -> float:
    shifted = _shifted(logits, 1)
    return math.log(np.exp(shifted).sum()) - float(shifted[token])


def _shifted(logits: Values, temperature: float) -> Values:
    shifted: Values = logits - logits.max()
    if temperature >= GREEDY_BELOW:
        shifted /= temperature
    return shifted


def _row(values: Values, logits: Values, top: int | None) -> Row:
    """The logits rank the tokens, as scores that have rounded to 0 cannot."""
    if top is None:
        return Row(values.copy())
    count = min(top, len(logits))
    ids = np.argpartition(logits, -count)[-count:]
    ids = ids[np.lexsort((ids, -logits[ids]))]
    return Row(values[ids], tuple(ids.tolist()))
