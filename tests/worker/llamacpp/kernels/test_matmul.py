import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from hypothesis import given
from hypothesis import strategies as st

from worker.llamacpp.kernels.graph import Graph, encoded, ggml
from worker.llamacpp.kernels.operations import WEIGHT_TYPES, Product
from worker.llamacpp.kernels.selection import select_kernels

kinds, seeds, threads = st.sampled_from(WEIGHT_TYPES), st.integers(0, 999), st.integers(1, 5)
ROWS = st.one_of(st.integers(1, 20), st.sampled_from([63, 129, 512]))


def random_weights(random, kind, panels, blocks, *experts):
    """Groups differ in scale and offset, so that every field of a block matters."""
    width = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] * blocks
    groups = *experts, 32 * panels, width // 16, 1
    scales, offsets = random.uniform(0.1, 2, groups), random.normal(0, 1, groups)
    values = random.standard_normal((*groups[:-1], 16)) * scales + offsets
    return values.reshape(*groups[:-2], width)


def stored(weights, kind):
    kind = GGMLQuantizationType[kind]
    return dequantize(encoded(weights, kind), kind).reshape(weights.shape)


def assert_close(result, expected):
    """Both round the activations to int8 alike, but ggml keeps some scales as float16."""
    scale = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    assert (np.abs(result - expected) <= 0.01 * scale).all()


@given(kinds, seeds, st.integers(1, 5), st.integers(1, 7), ROWS, st.integers(1, 2), threads)
def test_a_product_is_ggmls(kernels, kind, seed, panels, blocks, rows, batches, threads):
    random = np.random.default_rng(seed)
    weights = random_weights(random, kind, panels, blocks)
    case = Product(kind, weights, random.standard_normal((batches, rows, weights.shape[-1])))
    assert_close(kernels.compute(case, threads), kernels.reference(case))


@given(kinds, seeds, st.integers(1, 9), st.integers(1, 4), ROWS, st.booleans(), threads)
def test_a_product_with_experts_is_ggmls(kernels, kind, seed, experts, used, rows, shared, threads):
    random, used = np.random.default_rng(seed), min(used, experts)
    weights = random_weights(random, kind, 2, 2, experts)
    chosen = np.array([random.permutation(experts)[:used] for _ in range(rows)])
    inputs = random.standard_normal((rows, 1 if shared else used, weights.shape[-1]))
    case = Product(kind, weights, inputs, chosen)
    assert_close(kernels.compute(case, threads), kernels.reference(case))


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_the_largest_quants_overflow_no_sum(kernels, kind):
    weights = np.tile([[1.0], [-1.0]], (16, 512))
    weights[:, ::32] *= -1
    rows = np.tile([[1.0], [-1.0]], (1, 512))
    result = kernels.compute(Product(kind, weights, rows), 1)
    assert result == pytest.approx(rows @ stored(weights, kind).T, rel=1e-4)


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_a_row_has_the_same_result_in_any_batch(kernels, kind):
    random = np.random.default_rng(0)
    weights = random_weights(random, kind, 3, 64)
    rows = random.standard_normal((130, weights.shape[-1]))
    together = kernels.compute(Product(kind, weights, rows), 3)
    assert (kernels.compute(Product(kind, weights, rows[77:78]), 1) == together[77]).all()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_zeros_stay_zeros_and_a_nan_is_not_hidden(kernels, kind):
    rows = np.array([[0.0], [1e-42], [1.0]]).repeat(256, axis=1)
    rows[2, 100] = np.nan
    result = kernels.compute(Product(kind, np.ones((32, 256)), rows), 1)
    assert (result[:2] == 0).all()
    assert np.isnan(result[2]).all()


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_packed_embeddings_are_looked_up_and_read_back_whole(kernels, kind):
    random = np.random.default_rng(0)
    weights, ids = random_weights(random, kind, 3, 3), random.permutation(96)
    plain = encoded(weights, GGMLQuantizationType[kind])
    select_kernels(kernels.name)
    with Graph() as graph:
        table = graph.tensor(weights, kind, kernels.extension.buffer_type)
        rows = graph.operation("get_rows", table, graph.tensor(ids, "I32"))
        found = graph.compute(rows, weights.shape, threads=2)
        tail = np.empty(len(plain) // 96 * 50, np.uint8)
        ggml("backend_tensor_get", table, tail.ctypes.data, len(plain) - len(tail), len(tail))
    assert found == pytest.approx(stored(weights, kind)[ids], abs=1e-5)
    assert (tail == plain[-len(tail) :]).all()
