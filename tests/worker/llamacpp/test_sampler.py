import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from cluster.errors import EngineError
from cluster.protocol.engine import Sampling
from cluster.watermark import detect, green_list
from worker.llamacpp.sampling.filters import filtered
from worker.llamacpp.sampling.sampler import Sampler
from worker.logprobs import logprobs_of


def row(*logits):
    return np.array(logits, np.float32)


def random_row(seed, size=1000, spread=3):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def kept(logits, **settings):
    return filtered(logits, Sampling(**settings)) > 0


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
    st.sampled_from([0.05, 0.5, 0.95, 1]),
)
def test_filters_keep_what_transformers_keeps(seed, spread, min_p, top_k, top_p, typical_p):
    logits = random_row(seed, spread=spread)
    expected = MinPLogitsWarper(min_p)(None, torch.tensor(logits, dtype=torch.float64)[None])
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    expected = TopPLogitsWarper(top_p)(None, expected)
    if typical_p < 1:
        expected = TypicalLogitsWarper(typical_p)(None, expected)
    actual = kept(logits, min_p=min_p, top_k=top_k, top_p=top_p, typical_p=typical_p)
    assert actual.tolist() == expected[0].isfinite().tolist()


@given(st.integers(0, 1000), st.sampled_from([0.3, 2, 8]), st.sampled_from([0, 0.5, 0.9, 0.99]))
def test_tail_free_keeps_what_its_definition_keeps(seed, spread, z):
    logits = random_row(seed, spread=spread)
    ranked = np.argsort(-logits)
    bends = np.abs(np.diff(np.exp(logits[ranked].astype(float)), 2))
    count = max(np.argmax(bends.cumsum() / bends.sum() > z), 1)
    assert set(np.flatnonzero(kept(logits, tfs_z=z))) == set(ranked[:count])


@pytest.mark.parametrize("logits", [(0,), (0, -1), (0, 0, 0, 0)])
def test_tail_free_cuts_nothing_from_a_curve_with_no_bend(logits):
    assert kept(row(*logits), tfs_z=0.5).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0},
        {"typical_p": 0.99},
        {"tfs_z": 0},
        {"tfs_z": 0.99, "typical_p": 0.1, "top_p": 0.999, "top_k": 40},
        {"mirostat": 1, "mirostat_tau": 100, "mirostat_eta": 1},
        {"mirostat": 2, "mirostat_tau": 100, "mirostat_eta": 1},
        {"mirostat": 1, "mirostat_tau": 0, "mirostat_eta": 1},
        {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 1},
        {"watermark": True},
    ],
)
@pytest.mark.parametrize("ids", [[7], [7, 300], [7, 8, 999]])
@pytest.mark.parametrize("logits", [random_row(0), random_row(0, spread=200), row(*[0] * 1000)])
@pytest.mark.filterwarnings("error")
def test_every_method_keeps_to_a_mask(settings, ids, logits):
    sampler, allowed = Sampler(Sampling(**settings), (1,)), np.isin(np.arange(1000), ids)
    for _ in range(20):
        sampler.accept(token := sampler.sample(logits, allowed))
        assert token in ids


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_p": 0.65}, [4 / 7, 3 / 7, 0, 0]),
        ({"temperature": 0.5, "min_p": 0.3}, [16 / 25, 9 / 25, 0, 0]),
        # The entropy is 1.28, and the surprises are 0.92, 1.20, 1.61 and 2.30.
        ({"typical_p": 0.45}, [0, 3 / 5, 2 / 5, 0]),
        # The ranked curve is straight until it meets the tokens that cannot occur.
        ({"tfs_z": 0.5}, [4 / 9, 3 / 9, 2 / 9, 0]),
        # A mu of 2 bits that stays put keeps what has a probability of a quarter or more.
        ({"mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0}, [4 / 7, 3 / 7, 0, 0]),
        ({"mirostat": 2, "mirostat_eta": 0, "top_k": 1}, [0.4, 0.3, 0.2, 0.1]),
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


def zipf_row(exponent, size=2000):
    return (-exponent * np.log(np.random.default_rng(0).permutation(size) + 1)).astype(np.float32)


def mirostat_by_the_paper(probabilities, version, mu):
    """The distribution of one step."""
    ranked = np.sort(probabilities)[::-1]
    if version == 1:
        t = np.log(np.arange(2, 101) / np.arange(1, 100))
        s = (t * np.log(ranked[:99] / ranked[1:100])).sum() / (t * t).sum()
        k = int(((s - 1) * 2**mu / (1 - len(ranked) ** (1 - s))) ** (1 / s))
    else:
        k = (-np.log2(ranked) <= mu).sum()
    left = probabilities * (probabilities >= ranked[np.clip(k, 1, len(ranked)) - 1])
    return left / left.sum()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("exponent", "tau"), [(0.8, 3), (1.1, 2), (1.1, 5)])
def test_mirostat_follows_its_definition_and_holds_the_surprise(version, exponent, tau):
    logits, mu, surprises = zipf_row(exponent), 2 * tau, []
    probabilities = torch.tensor(logits).double().softmax(0).numpy()
    sampler = Sampler(Sampling(mirostat=version, mirostat_tau=tau, mirostat_eta=0.2), ())
    for _ in range(500):
        expected = mirostat_by_the_paper(probabilities, version, mu)
        sampler.accept(token := sampler.sample(logits))
        assert expected.cumsum().searchsorted(sampler.draw, "right") == token
        surprises.append(-np.log2(expected[token]))
        mu -= 0.2 * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.1)


def test_mirostat_learns_only_from_a_choice_that_is_accepted():
    logits, sampling = zipf_row(1.1), Sampling(mirostat=2, mirostat_eta=1)
    overruled, resumed = Sampler(sampling, ()), Sampler(sampling, ())
    for _ in range(20):
        other = overruled.sample(logits) ^ 1
        overruled.accept(other)
        resumed.accept(other)
    choices = [(sampler.sample(logits), sampler.draw) for sampler in (overruled, resumed)]
    assert choices[0] == choices[1]


def test_the_watermark_favours_green_tokens_before_the_temperature():
    logits = np.zeros(1000, np.float32)
    for temperature in 1, 2:
        sampler, previous, green = Sampler(Sampling(0, temperature, watermark=True), (4, 5)), 5, []
        for _ in range(2000):
            sampler.accept(token := sampler.sample(logits))
            green.append(green_list(previous, 1000)[token])
            previous = token
        assert np.mean(green) == pytest.approx(1 / (1 + np.exp(-2 / temperature)), abs=0.025)


def test_the_first_token_is_marked_by_the_last_of_the_prompt_even_if_greedy():
    for last in range(20):
        sampler = Sampler(Sampling(temperature=0, watermark=True), (99, last))
        assert sampler.sample(np.zeros(100, np.float32)) == green_list(last, 100).argmax()


@pytest.mark.parametrize("watermark", [False, True])
def test_the_detector_tells_marked_output_from_plain(watermark):
    tokens = draws(random_row(0, spread=1), 100, watermark=watermark)
    assert detect(tokens, 1000).watermarked == watermark


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.9, "typical_p": 0.5}])
def test_the_reported_draw_is_uniform_and_replays_the_choice(settings):
    logits, sampling = random_row(1), Sampling(**settings)
    cumulative = filtered(logits - logits.max(), sampling).cumsum(dtype=float)
    sampler, numbers = Sampler(sampling, ()), []
    for _ in range(2000):
        sampler.accept(token := sampler.sample(logits))
        numbers.append(sampler.draw)
        assert cumulative.searchsorted(sampler.draw * cumulative[-1], "right") == token
    # Kolmogorov and Smirnov's bound, at a level of 0.001.
    assert np.abs(np.sort(numbers) - np.linspace(0, 1, 2000)).max() < 1.95 / np.sqrt(2000)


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
