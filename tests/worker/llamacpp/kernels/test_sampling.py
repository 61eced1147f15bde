import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.llamacpp.kernels import sampling
from worker.llamacpp.kernels.libraries import instruction_sets
from worker.llamacpp.kernels.sampling import draw, weigh

sizes = st.sampled_from([1, 3, 17, 255, 256, 257, 1000, 20_011])


@pytest.fixture(scope="module", params=[*instruction_sets(), "portable"], autouse=True)
def each_library(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "instruction_sets", lambda: [request.param])
        sampling._library.cache_clear()
        yield
    sampling._library.cache_clear()


def by_definition(scores, temperature, min_p, top_k, top_p):
    weights = np.exp((scores.astype(float) - scores.max()) / temperature)
    weights[weights < min_p] = 0
    if top_k:
        weights[weights < np.sort(weights)[-top_k:][0]] = 0
    ranked = np.sort(weights)[::-1]
    last = min(ranked.cumsum().searchsorted(top_p * ranked.sum()), len(ranked) - 1)
    return weights * (weights >= ranked[last]) if top_p < 1 else weights


@settings(max_examples=300)
@given(
    st.integers(0, 999),
    sizes,
    st.sampled_from([0.1, 0.7, 2]),
    st.sampled_from([0, 0, 0.013, 1]),
    st.sampled_from([0, 0, 1, 40, 300, 10**12]),
    st.sampled_from([0, 0.47, 0.93, 1, 1]),
    st.sampled_from([0, 0.5, 0.999]),
)
def test_weights_are_those_of_the_definition(seed, size, temperature, min_p, top_k, top_p, masked):
    random = np.random.default_rng(seed)
    scores = random.normal(0, 3, size).round(2).astype(np.float32)  # With many ties.
    scores[1:][random.random(size - 1) < masked] = -np.inf
    weights, best = weigh(scores, temperature, min_p, top_k, top_p)
    assert best == scores.max()
    expected = by_definition(scores, temperature, min_p, top_k, top_p)
    np.testing.assert_allclose(weights, expected, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("place", [0, 300, 1002])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_reported(place, value):
    scores = np.zeros(1003, np.float32)
    scores[[1, place]] = -np.inf, value
    np.testing.assert_equal(weigh(scores, 1, top_k=5)[1], value)


@given(st.integers(0, 999), sizes)
def test_a_draw_is_a_race_of_blocks_and_then_of_ids(seed, size):
    weights = np.random.default_rng(seed).random(size, np.float32) ** 8
    random = np.random.default_rng(seed)
    blocks = np.add.reduceat(weights, np.arange(0, size, 256))
    first = 256 * np.argmax(blocks / random.standard_exponential(len(blocks)))
    block = weights[first : first + 256]
    speeds = block / random.standard_exponential(len(block))
    token, time = draw(weights, np.random.default_rng(seed))
    assert token == first + speeds.argmax()
    assert time == pytest.approx(block.sum() / speeds.max(), rel=1e-5)
