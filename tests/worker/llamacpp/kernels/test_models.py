"""The kernels inside whole models."""

import asyncio
import logging
import re
from contextlib import closing
from dataclasses import replace
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import psutil
import pytest

from cluster.errors import ConfigError, EngineError, ModelError
from cluster.protocol.engine import Sampling
from tests.models import small_gguf
from tests.router.api.conftest import small_tokenizer
from tests.worker.llamacpp.answers import answer, request
from worker.llamacpp.engine import LlamaCppEngine
from worker.llamacpp.kernels import selection, self_check
from worker.llamacpp.kernels.operations import Product
from worker.llamacpp.kernels.selection import LLAMA_CPP, extensions, select_kernels
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner
from worker.llamacpp.native.shape import Shape, generation_params, measure

TOKENS = 512


@cache
def text():
    """From Python's language reference."""
    return small_tokenizer().encode(topics["execmodel"])[:TOKENS]


@cache
def logprobs(path, kernels, cache_type="f16"):
    """Most of the text as a prompt, and its end a token at a time."""
    select_kernels(kernels)
    with closing(LlamaModel(path)) as model:
        params = generation_params(model, Shape(1, 64, 1, cache_type=cache_type), TOKENS)
        starts = [*range(0, TOKENS - 64, 64), *range(TOKENS - 64, TOKENS)]
        with closing(Runner(model, params, params.n_batch)) as runner:
            rows = []
            for start, end in zip(starts, [*starts[1:], TOKENS], strict=True):
                runner.compute(runner.fill(0, 0, start, text()[start:end], end - start))
                rows.append(runner.logits(end - start).copy())
    logits = np.concatenate(rows)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def divergence(*arguments):
    """From the float32 model, in nats a token."""
    exact = logprobs(small_gguf("f32"), LLAMA_CPP)
    return float((np.exp(exact) * (exact - logprobs(*arguments))).sum(1).mean())


@pytest.fixture(scope="module", autouse=True)
def free_logprobs():
    yield
    logprobs.cache_clear()


@pytest.mark.parametrize(
    ("weights", "cache_type"),
    [("q8_0", "f16"), ("q8_0", "q8_0"), ("q4_k_m", "f16"), ("q4_0", "f16")],
)
def test_real_text_diverges_from_float32_no_more_than_with_llama_cpp(kernels, weights, cache_type):
    path, before = small_gguf(weights), kernels.extension.computed
    ours, theirs = (divergence(path, name, cache_type) for name in (kernels.name, LLAMA_CPP))
    print(f"{weights}, {cache_type} cache: {ours:.5f} on {kernels.name}, and {theirs:.5f}")
    assert kernels.extension.computed > before
    assert 0 < ours <= 1.1 * theirs


def test_the_weights_are_in_memory_once(kernels, caplog):
    path = small_gguf()
    select_kernels(kernels.name)
    with caplog.at_level(logging.DEBUG, "worker.llamacpp.native"), closing(LlamaModel(path)):
        assert str(path) not in {each.path for each in psutil.Process().memory_maps()}
    buffers = dict(re.findall(r"(\w+) model buffer size = ([\d.]+) MiB", caplog.text))
    mebibytes = path.stat().st_size / 2**20
    # The table of embeddings, which is also the output layer, is a fifth of this model.
    assert 0.95 * mebibytes < float(buffers["TOKENYARD"]) < mebibytes
    assert sum(map(float, buffers.values())) < mebibytes


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen2vl", "jamba"])
async def test_mixed_steps_give_the_answers_of_llama_cpp(start, kernels, architecture):
    greedy = {"sampling": Sampling(temperature=0), "logprobs": 0}
    asked = [request([*range(40), *range(n, n + 30 * n)], 12, **greedy) for n in range(4)]

    async def answers(name):
        engine = start(architecture, kernels=name, kv_tokens=512, threads=2)
        assert (await engine.info()).kernels == name
        return await asyncio.gather(*(answer(engine, each) for each in asked))

    before, theirs = kernels.extension.computed, await answers(LLAMA_CPP)
    assert kernels.extension.computed == before
    for own, expected in zip(await answers(kernels.name), theirs, strict=True):
        assert own.ids == expected.ids
        assert own.logprobs[-1].chosen == pytest.approx(expected.logprobs[-1].chosen, abs=0.01)
    assert kernels.extension.computed > before


async def test_a_q8_0_cache_takes_about_half_and_answers():
    path, tokenizer = small_gguf(), small_tokenizer()
    full, half = (measure(path, Shape(1, 1, 1, cache_type=kind)) for kind in ("f16", "q8_0"))
    assert half.per_token / full.per_token == pytest.approx(34 / 64, abs=0.01)
    engine = LlamaCppEngine(
        path, context_length=64, max_sequences=1, threads=1, kv_cache_type="q8_0"
    )
    asked = request(tokenizer.encode("1, 2, 3, 4, 5,"), 6, sampling=Sampling(temperature=0))
    ids = (await answer(engine, asked)).ids
    await engine.close()
    assert b"".join(map(tokenizer.bytes_of, ids)) == b" 6, 7,"


async def test_a_head_size_that_q8_0_cannot_hold_is_refused(start, monkeypatch):
    monkeypatch.setattr("tests.worker.llamacpp.tiny.HEADS", 4)
    with pytest.raises(ModelError, match="q8_0"):
        start(kv_cache_type="q8_0")


async def test_kernels_that_the_machine_lacks_are_refused(start, monkeypatch):
    monkeypatch.setattr(selection, "extensions", dict)
    with pytest.raises(ConfigError, match="kernels is avx512, which this machine cannot run"):
        start(kernels="avx512")


def test_the_self_check_notices_a_wrong_result(kernels, monkeypatch):
    select_kernels(LLAMA_CPP)
    self_check.check(kernels.extension)
    compute = Product.compute

    def misread(case, buffer_type, threads):
        case = replace(case, weights=case.weights[..., ::-1]) if buffer_type else case
        return compute(case, buffer_type, threads)

    monkeypatch.setattr(Product, "compute", misread)
    with pytest.raises(EngineError, match=r"the Q8_0 product differs from llama\.cpp's"):
        self_check.check(kernels.extension)


def test_after_a_failed_check_llama_cpp_computes(monkeypatch, caplog):
    def unfit(name):
        raise EngineError("they do not fit")

    monkeypatch.setattr(selection, "instruction_sets", lambda: ["avx2"])
    monkeypatch.setattr(selection, "Extension", unfit)
    assert extensions.__wrapped__() == {}
    assert "take the place of Tokenyard's: they do not fit" in caplog.text
