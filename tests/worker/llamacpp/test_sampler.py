import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from cluster.contract import Sampling
from cluster.errors import EngineError
from worker.llamacpp.sampler import Sampler, _floor, logprobs_of


def row(*logits):
    return np.array(logits, np.float32)


def random_row(seed, size=1000, spread=3):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def draws(logits, count, **settings):
    sampler = Sampler(Sampling(**settings), ())
    tokens = []
    for _ in range(count):
        tokens.append(sampler.sample(logits))
        sampler.accept(tokens[-1])
    return tokens


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 2, 8]),
    st.sampled_from([0, 0.001, 0.2, 1]),
    st.sampled_from([0, 1, 7, 300, 5000]),
    st.sampled_from([0, 0.1, 0.5, 0.9, 0.99, 1]),
)
def test_filters_keep_what_transformers_keeps(seed, spread, min_p, top_k, top_p):
    logits = random_row(seed, spread=spread)
    expected = MinPLogitsWarper(min_p)(None, torch.tensor(logits, dtype=torch.float64)[None])
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    expected = TopPLogitsWarper(top_p)(None, expected)
    weights = np.exp(logits - logits.max())
    kept = weights >= _floor(weights, Sampling(min_p=min_p, top_k=top_k, top_p=top_p))
    assert kept.tolist() == expected[0].isfinite().tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_p": 0.65}, [4 / 7, 3 / 7, 0, 0]),
        ({"temperature": 0.5, "min_p": 0.3}, [16 / 25, 9 / 25, 0, 0]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, expected):
    ids = [3, 200, 256, 699]  # In one block, in another, and in the last, which is short.
    logits = np.full(700, -np.inf, np.float32)
    logits[ids] = np.log([0.4, 0.3, 0.2, 0.1])
    counts = np.bincount(draws(logits, 4000, **settings), minlength=700)
    assert counts[ids].sum() == 4000
    assert counts[ids] / 4000 == pytest.approx(expected, abs=0.025)


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    logits = random_row(0, spread=1)
    settings = {"seed": 2**63 - 1, "frequency_penalty": 1.0, "repetition_penalty": 1.3}
    whole = draws(logits, 30, **settings)
    resumed = Sampler(Sampling(**settings), ())
    for token in whole[:29]:
        resumed.accept(token)
    assert resumed.sample(logits) == whole[29]
    assert draws(logits, 30, **{**settings, "seed": 1}) != whole


def test_slight_noise_in_the_logits_seldom_changes_a_draw():
    logits = random_row(0, size=50_000, spread=2)
    noisy = logits + random_row(1, size=50_000, spread=0.02)
    assert np.mean(np.equal(draws(logits, 200), draws(noisy, 200))) > 0.95


@pytest.mark.parametrize(
    ("logits", "settings", "prompt", "output", "expected"),
    [
        ((2, 1.5), {"logit_bias": {1: 0.6}}, (), (), 1),
        ((2, 1.5), {"repetition_penalty": 1.5}, (0,), (), 1),
        ((-1, -1.4), {"repetition_penalty": 1.5}, (), (0,), 1),
        ((2, 1.5), {"presence_penalty": 1, "frequency_penalty": 1}, (0,), (), 0),
        ((2, 1.5), {"presence_penalty": 0.6}, (), (0,), 1),
        ((2, 1.5), {"presence_penalty": 0.3}, (), (0, 0), 0),
        ((2, 1.5), {"frequency_penalty": 0.3}, (), (0, 0), 1),
        ((0, 1.5), {"logit_bias": {0: 2}, "repetition_penalty": 2}, (0,), (), 1),
    ],
)
def test_bias_and_penalties(logits, settings, prompt, output, expected):
    sampler = Sampler(Sampling(temperature=0, **settings), prompt)
    for token in output:
        sampler.accept(token)
    given_logits = row(*logits)
    assert sampler.sample(given_logits) == expected
    assert given_logits.tolist() == row(*logits).tolist()


def test_a_mask_outranks_a_bias_and_comes_before_top_k():
    sampler = Sampler(Sampling(top_k=1, logit_bias={0: 100}), ())
    assert sampler.sample(row(5, -900, -901), np.array([False, True, True])) == 1


@pytest.mark.parametrize("logits", [(0, np.nan), (np.inf, 0), (-np.inf, -np.inf)])
def test_broken_logits_are_an_error(logits):
    with pytest.raises(EngineError, match="No token can be sampled"):
        Sampler(Sampling(), ()).sample(row(*logits))


def test_logprobs_match_torch():
    logits = random_row(3)
    expected = torch.tensor(logits).log_softmax(0)
    values, ids = expected.topk(5)
    result = logprobs_of(logits, 17, 5)
    assert result.chosen == pytest.approx(expected[17].item(), abs=1e-5)
    assert [token for token, _ in result.top] == ids.tolist()
    assert [value for _, value in result.top] == pytest.approx(values.tolist(), abs=1e-5)
    assert logprobs_of(logits, 17, 0).top == ()
