"""The type of a model's weights: what is chosen, and what is reported."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from cluster.config.schema import ModelConfig, PoolConfig
from cluster.errors import ModelError
from cluster.models.gguf_header import read_quantization
from cluster.protocol.engine import GenerateRequest, Sampling
from tests.models import embedding_folder, small_gguf
from tests.router.api.conftest import small_tokenizer
from tests.tiny_models import write_model
from tests.worker.engines import run
from tests.worker.llamacpp.tiny import write_tiny
from worker.llamacpp.engine import LlamaCppEngine
from worker.loading import load_engine
from worker.replica_spec import ReplicaSpec


async def reported(source, **engine_args):
    pool = PoolConfig(engine="llamacpp", threads=1, max_sequences=1, engine_args=engine_args)
    model = ModelConfig(name="m", source=str(source), context_length=64)
    engine = await load_engine(ReplicaSpec.of(model, pool))
    info = await engine.info()
    await engine.close()
    return info.quantization


async def test_a_conversion_reports_its_type(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENYARD_CACHE", str(tmp_path / "cache"))
    write_model(tmp_path / "model")
    assert await reported(tmp_path / "model") == "q8_0"
    assert await reported(tmp_path / "model", quantization="f16") == "f16"


async def test_an_embedding_model_keeps_16_bits_unless_told_otherwise():
    assert await reported(embedding_folder()) == "f16"
    assert await reported(embedding_folder(), quantization="q8_0") == "q8_0"


async def test_a_gguf_reports_its_own_type_and_refuses_another(tmp_path):
    path = write_tiny(tmp_path / "misnamed-q4_k_m.gguf", "llama")
    assert await reported(path) == await reported(path, quantization="f32") == "f32"
    with pytest.raises(ModelError, match=r"quantization is q8_0, but .* a GGUF file of f32"):
        await reported(path, quantization="q8_0")


@pytest.mark.parametrize(
    ("stated", "stored", "expected"),
    [
        (LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K, "q4_k_m"),
        (None, Type.Q6_K, "q6_k"),
        (LlamaFileType.GUESSED, Type.Q8_0, "q8_0"),
        (LlamaFileType.MOSTLY_F16, Type.Q4_0, "q4_0"),
        (LlamaFileType.MOSTLY_Q8_0, Type.BF16, "bf16"),
    ],
)
def test_the_tensors_outrank_a_header_that_is_wrong_or_silent(tmp_path, stated, stored, expected):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    if stated is not None:
        writer.add_file_type(stated)
    for name in "ab":
        writer.add_tensor(f"{name}_norm", np.zeros(256, np.float32))
    blocks = np.zeros(gguf.quant_shape_to_byte_shape((8, 256), stored), np.uint8)
    writer.add_tensor("matrix", blocks, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert read_quantization(tmp_path / "model.gguf") == expected


@pytest.mark.parametrize("quantization", ["q4_0", "q4_k_m"])
async def test_four_bits_make_a_smaller_model_that_still_answers(quantization):
    path = small_gguf(quantization)
    assert path.stat().st_size < 0.75 * small_gguf().stat().st_size
    assert not list(path.parent.glob("*.f16"))
    tokenizer = small_tokenizer()
    engine = LlamaCppEngine(path, context_length=64, max_sequences=1, threads=1)
    prompt = tuple(tokenizer.encode("1, 2, 3, 4, 5,"))
    answer = await run(engine, GenerateRequest("id", prompt, 6, Sampling(temperature=0)))
    info = await engine.info()
    await engine.close()
    assert b"".join(map(tokenizer.bytes_of, answer.ids)) == b" 6, 7,"
    assert (info.quantization, info.vocabulary) == (quantization, tokenizer.fingerprint)
