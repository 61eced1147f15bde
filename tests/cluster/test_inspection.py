"""The arithmetic of an inspection, against its definitions in float64."""

import math

import numpy as np
import pytest

from cluster.protocol.inspection import Inspection, confidence, inspect_token

EVERYTHING = frozenset({"logits", "scores", "score", "confidence", "random", "loss"})
LOGITS = np.random.default_rng(0).normal(0, 4, 50_000).astype(np.float32)


def probabilities(temperature):
    weights = np.exp(LOGITS.astype(np.float64) / temperature)
    return weights / weights.sum()


@pytest.mark.parametrize(("temperature", "used"), [(0, 1), (0.3, 0.3), (1, 1), (2, 2)])
def test_outputs_follow_their_definitions(temperature, used):
    inspected_token = inspect_token(Inspection(EVERYTHING), LOGITS, 7, temperature, 0.25)
    expected = probabilities(used)
    entropy = -(expected * np.log(expected)).sum()
    np.testing.assert_allclose(inspected_token.scores.values, expected, rtol=1e-4, atol=1e-30)
    assert inspected_token.score == inspected_token.scores.values[7]
    assert inspected_token.confidence == pytest.approx(
        1 - entropy / math.log(len(LOGITS)), abs=1e-6
    )
    assert inspected_token.loss == pytest.approx(-math.log(probabilities(1)[7]))
    assert inspected_token.random == 0.25
    assert not np.shares_memory(inspected_token.logits.values, LOGITS)


def test_confidence_runs_from_no_idea_to_certainty():
    assert confidence(np.zeros(1000, np.float32), 1) == pytest.approx(0, abs=1e-9)
    assert confidence(np.float32([0, 0, -np.inf, -np.inf]), 1) == pytest.approx(0.5)
    assert confidence(LOGITS, 1e-4) == 1


@pytest.mark.parametrize("top", [1, 20, 60_000])
def test_top_ranks_even_scores_that_have_rounded_to_zero(top):
    inspected_token = inspect_token(Inspection(EVERYTHING, top=top), LOGITS, 7, 1e-3)
    best = np.argsort(-LOGITS, kind="stable")[:top]
    assert inspected_token.scores.ids == inspected_token.logits.ids == tuple(best)
    assert (inspected_token.logits.values == LOGITS[best]).all()
