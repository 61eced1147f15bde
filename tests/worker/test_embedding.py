"""The contract's promises for an embedding model, on both engines. Choose with -k.

transformers is the reference. Each engine starts once, so the test that closes it comes last.
"""

import asyncio
from importlib.util import find_spec

import numpy as np
import pytest
import pytest_asyncio

from cluster.config.schema import ModelConfig, PoolConfig
from cluster.errors import ContextLengthError, EngineError, RequestError, UnavailableError
from cluster.protocol.engine import GenerateRequest, PoolingRequest
from router.models.model import Model
from tests.models import embedding_folder
from tests.worker.engines import on_this_machine
from worker.loading import load_engine
from worker.replica_spec import ReplicaSpec

pytestmark = pytest.mark.asyncio(loop_scope="module")

PACKAGES = {"llamacpp": "llama_cpp", "vllm": "vllm"}
PRECISION = {"llamacpp": {"quantization": "f32"}, "vllm": {"dtype": "float32"}}


def config():
    return ModelConfig(name="mini", source=str(embedding_folder()))


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=PACKAGES)
async def engine(request):
    import torch

    name = request.param
    if find_spec(PACKAGES[name]) is None:
        pytest.skip(f"{PACKAGES[name]} is not installed")
    gpus = int(name == "vllm" and bool(torch.version.cuda))
    pool = PoolConfig(engine=name, gpus=gpus, max_sequences=16, engine_args=PRECISION[name])
    with on_this_machine():
        started = await load_engine(ReplicaSpec.of(config(), pool))
    yield started
    await started.close()


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    model = AutoModel.from_pretrained(embedding_folder())
    return torch.no_grad()(lambda ids: model(torch.tensor([ids]))[0][0].mean(0).numpy())


def sentence(length, seed=0):
    return (101, *np.random.default_rng(seed).integers(2000, 20000, length - 2).tolist(), 102)


async def embed(engine, *inputs):
    output = await engine.encode(PoolingRequest("id", inputs))
    return [np.frombuffer(vector, "<f4") for vector in output.vectors]


def error_of(vector, expected):
    return np.linalg.norm(vector - expected) / np.linalg.norm(expected)


async def test_it_has_the_routers_vocabulary_and_the_models_length(engine):
    info = await engine.info()
    assert (info.vocabulary, info.context_length) == (
        Model.load(config()).tokenizer.fingerprint,
        256,
    )


async def test_vectors_are_pooled_in_order_and_not_normalised(engine, reference):
    inputs = [sentence(length, length) for length in (256, 2, 40, 3, 255, *range(5, 25))]
    vectors = await embed(engine, *inputs)
    worst = max(error_of(v, reference(ids)) for v, ids in zip(vectors, inputs, strict=True))
    print(f"worst relative error: {worst:.1e}")
    assert worst < 0.01


async def test_concurrent_requests_share_steps(engine, reference):
    inputs, before = [sentence(12, seed) for seed in range(48)], engine.load().progress
    answers = await asyncio.gather(*(embed(engine, ids) for ids in inputs))
    assert 0 < engine.load().progress - before < len(inputs) / 2
    assert all(
        error_of(v, reference(ids)) < 0.01 for (v,), ids in zip(answers, inputs, strict=True)
    )


async def test_what_it_cannot_take_is_refused(engine):
    with pytest.raises(ContextLengthError, match=r"257 tokens.*256"):
        await embed(engine, sentence(3), sentence(257))
    for wrong in (30522,), (-1,), ():
        with pytest.raises(RequestError):
            await embed(engine, sentence(3), wrong)
    with pytest.raises(RequestError, match="generates no text"):
        await anext(engine.generate(GenerateRequest("id", (101,), 4)))
    await engine.check_health()


async def busy(engine):
    """Start many steps' worth of work, and return once it is under way."""
    before = engine.load().progress
    work = asyncio.create_task(embed(engine, *(sentence(256, seed) for seed in range(600))))
    while engine.load().progress == before:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return work


async def test_cancelling_stops_the_work(engine):
    work = await busy(engine)
    work.cancel()
    await asyncio.wait([work])
    before = engine.load().progress
    for seed in range(8):
        await embed(engine, sentence(3, seed))
    after = engine.load().progress
    await asyncio.sleep(0.5)
    assert after - before < 24
    assert engine.load().progress - after <= 1


async def test_closing_ends_open_requests(engine):
    work = await busy(engine)
    await engine.close()
    for attempt in work, embed(engine, sentence(3)):
        with pytest.raises(UnavailableError):
            await attempt
    with pytest.raises(EngineError):
        await engine.check_health()
