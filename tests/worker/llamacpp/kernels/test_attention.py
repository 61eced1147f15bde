from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.llamacpp.kernels.graph import encoded
from worker.llamacpp.kernels.operations import Attention

SIZES = [(size, size) for size in (32, 64, 80, 96, 128, 256)] + [(192, 128)]


def batch(random, counts, prefix, history, window, layout):
    """The mask and the cell lists, as llama.cpp makes them, and the size of the cache.

    Sequences have `counts` new tokens. Each shares some of a prefix, and all cells lie mixed.
    """
    size = prefix + sum(counts) + len(counts) * history + 9
    free = iter(random.permutation(size))
    shared = [next(free) for _ in range(prefix)]
    seen = np.zeros((sum(counts), size), bool)
    rows = iter(seen)
    for count in counts:
        cells = shared[: random.choice([prefix, prefix // 2, 0])]
        cells += [next(free) for _ in range(random.integers(history + 1))]
        for _ in range(count):
            cells.append(next(free))
            next(rows)[cells[-window:]] = True
    slices = seen.reshape(len(counts) if layout == "slices" else 1, -1, size)
    lists = None
    if layout != "whole cache":
        used = [np.flatnonzero(each.any(0)) for each in slices]
        columns = max(map(len, used)) + 3
        lists = np.array([[*cells, *[-1] * (columns - len(cells))] for cells in used])
        slices = np.take_along_axis(slices, lists[:, None], 2) & (lists[:, None] >= 0)
    return np.where(slices, 0, -np.inf)[:, None], lists, size


@st.composite
def cases(draw):
    random = np.random.default_rng(draw(st.integers(0, 999)))
    layout = draw(st.sampled_from(["whole cache", "one list", "slices"]))
    counts = draw(st.lists(st.sampled_from([1, 1, 2, 5, 9, 70]), min_size=1, max_size=5))
    if layout == "slices":
        counts = counts[:1] * len(counts)
    prefix, history = (draw(st.sampled_from([0, 7, 64, 150])) for _ in range(2))
    window = draw(st.sampled_from([1, 20, 100, 10**6]))
    mask, lists, size = batch(random, counts, prefix, history, window, layout)
    key_size, value_size = draw(st.sampled_from(SIZES))
    cache_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 4, 7, 16]))
    heads, sharpness = cache_heads * group, draw(st.sampled_from([1, 8]))
    return Attention(
        "F16" if key_size % 32 else draw(st.sampled_from(["F16", "Q8_0"])),
        random.normal(0, sharpness, (len(mask), mask.shape[2], heads, key_size)),
        random.standard_normal((size, cache_heads, key_size)),
        random.standard_normal((size, cache_heads, value_size)),
        mask,
        lists,
        sinks=random.normal(0, 5, heads) if draw(st.booleans()) else None,
        soft_cap=draw(st.sampled_from([0, 0, 2, 50])),
    )


def by_definition(case):
    kind, group = GGMLQuantizationType[case.kind], case.queries.shape[2] // case.keys.shape[1]
    keys, values = (
        dequantize(encoded(each, kind), kind).reshape(each.shape).repeat(group, 1).swapaxes(0, 1)
        for each in (case.keys, case.values)
    )
    results = []
    for number, queries in enumerate(case.queries):
        cells = slice(None) if case.cells is None else case.cells[number]
        scores = queries.swapaxes(0, 1) @ keys[:, cells].swapaxes(1, 2) / keys.shape[-1] ** 0.5
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        weights = np.exp(scores + (0 if case.mask is None else case.mask[number]))
        sinks = 0 if case.sinks is None else np.exp(case.sinks)[:, None, None]
        results.append(weights @ values[:, cells] / (weights.sum(-1, keepdims=True) + sinks))
    return np.swapaxes(results, 1, 2)


@settings(max_examples=150)
@given(cases(), st.integers(1, 5))
def test_attention_is_ggmls_and_nearer_to_the_definition(kernels, case, threads):
    result = kernels.compute(case, threads)
    assert np.abs(result - by_definition(case)).max() < 5e-4
    # ggml rounds the queries to the cache's type.
    rounding = {"F16": 0.005, "Q8_0": 0.1}[case.kind] * case.queries.std()
    assert np.abs(result - kernels.reference(case)).max() < rounding


def plain(tokens=5, cells=100, size=64, **fields):
    normal = np.random.default_rng(0).standard_normal
    return Attention("F16", normal((1, tokens, 4, size)), *normal((2, cells, 2, size)), **fields)


@pytest.mark.parametrize("tokens", [1, 100])
def test_without_a_mask_every_cell_is_seen(kernels, tokens):
    case = plain(tokens)
    assert np.abs(kernels.compute(case, 2) - by_definition(case)).max() < 1e-4


def test_a_token_that_sees_nothing_gets_zeros(kernels):
    mask = np.zeros((1, 1, 5, 100))
    mask[..., 2, :] = -np.inf
    result = kernels.compute(plain(mask=mask), 2)[0]
    assert [bool(row.any()) for row in result] == [True, True, False, True, True]


def test_what_other_sequences_and_unused_cells_hold_has_no_effect(kernels):
    mask = np.full((1, 1, 2, 100), -np.inf)
    mask[..., 0, 0:60:2] = mask[..., 1, 1:60:2] = 0
    case = plain(2, mask=mask)
    expected = kernels.compute(case, 2)[0, 0]
    for cache in case.keys, case.values:
        cache[1::2] = cache[60:] = np.nan
    own, other = kernels.compute(case, 2)[0]
    assert (own == expected).all()
    assert np.isnan(other).all()


def test_layers_with_masks_of_one_shape_each_get_their_own_plan(kernels):
    masks = [np.triu(np.full((1, 1, 5, 100), -np.inf), start) for start in (10, 50, 90)]
    for number in 0, 1, 0, 1, 2, 0, 0:
        case = plain(mask=masks[number])
        assert np.abs(kernels.compute(case, 2) - by_definition(case)).max() < 1e-4


RANDOM = np.random.default_rng(0).random((1, 1, 12, 400))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(plain(12, 400, mask=RANDOM), id="biases"),
        pytest.param(plain(12, 400, mask=np.where(RANDOM < 0.5, 0, -np.inf)), id="scattered"),
        pytest.param(plain(mask=np.zeros((1, 1, 5, 100)), alibi=8), id="ALiBi"),
        pytest.param(plain(size=36), id="head size"),
        pytest.param(replace(plain(), kind="Q4_0"), id="cache type"),
    ],
)
def test_other_cases_stay_with_ggml(kernels, case):
    result = kernels.compute(case, 2, expect_ours=False)
    assert result == pytest.approx(kernels.reference(case), abs=1e-5)
