"""LoRA adapters on the real engine, against PEFT."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from cluster.errors import EngineError
from cluster.protocol.engine import Adapter, Sampling
from tests.models import small_folder, small_gguf
from tests.tiny_adapters import write_adapter
from tests.worker.llamacpp.answers import answer, request
from worker.llamacpp.convert.lora import ensure_lora
from worker.llamacpp.engine import LlamaCppEngine
from worker.llamacpp.loading.planning import Disk

PROMPT = range(1000, 1024)
GREEDY = Sampling(temperature=0)


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    model = small_gguf("f32")
    monkeypatch.setenv("TOKENYARD_CACHE", str(tmp_path / "cache"))
    engine = LlamaCppEngine(model, context_length=256, max_sequences=4, threads=1, max_adapters=2)
    engine.path = model
    yield engine
    await engine.close()


def adapter_in(folder, **settings):
    return Adapter(str(write_adapter(folder, small_folder(), **settings)))


async def scores(engine, adapter):
    batch = await answer(engine, request(PROMPT, 1, prompt_logprobs=0, adapter=adapter))
    return np.array([each.chosen for each in batch.prompt_logprobs])


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "alpha_pattern": {"q_proj": 2}}])
async def test_it_computes_what_peft_does(engine, tmp_path, settings):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    adapter = adapter_in(tmp_path / "lora", strength=0.03, **settings)
    base = AutoModelForCausalLM.from_pretrained(small_folder(), dtype=torch.float32)
    with torch.no_grad():
        logits = PeftModel.from_pretrained(base, adapter.source)(torch.tensor([PROMPT])).logits[0]
    expected = logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()
    np.testing.assert_allclose(await scores(engine, adapter), expected, atol=0.05)
    assert abs(await scores(engine, None) - expected).max() > 0.5


async def test_more_adapters_than_fit_run_together_and_share_no_cache(engine, tmp_path):
    adapters = [None, *(adapter_in(tmp_path / str(seed), seed=seed) for seed in range(3))]
    asked = [request(PROMPT, 6, sampling=GREEDY, logprobs=0, adapter=each) for each in adapters]
    alone = [await answer(engine, each) for each in asked]
    assert [batch.cached_tokens for batch in alone] == [0] * 4
    assert len({round(batch.logprobs[0].chosen, 2) for batch in alone}) == 4
    assert (await answer(engine, asked[-1])).cached_tokens == len(PROMPT) - 1
    together = await asyncio.gather(*(answer(engine, each) for each in asked))
    for one, other in zip(alone, together, strict=True):
        assert one.ids == other.ids
        assert one.logprobs[-1].chosen == pytest.approx(other.logprobs[-1].chosen, abs=0.05)


async def test_a_gguf_adapter_is_used_as_it_is(engine, tmp_path):
    folder = adapter_in(tmp_path / "lora")
    file = shutil.copy(ensure_lora(folder, engine.path), tmp_path / "lora.gguf")
    assert await scores(engine, Adapter(str(file))) == pytest.approx(await scores(engine, folder))


async def test_a_bad_adapter_fails_alone_and_says_why(engine, tmp_path):
    other = json.loads((small_folder() / "config.json").read_text()) | {"hidden_size": 288}
    (tmp_path / "config.json").write_text(json.dumps(other))
    cut = adapter_in(tmp_path / "cut")
    (tmp_path / "cut" / "adapter_model.safetensors").write_bytes(b"\xff" * 64)
    for adapter, reason in (
        (Adapter(str(tmp_path)), "has no adapter_config.json"),
        (Adapter(str(tmp_path / "absent")), "No file or folder"),
        (cut, "damaged"),
        (adapter_in(tmp_path / "dora", use_dora=True), "use_dora"),
        (adapter_in(tmp_path / "pissa", init_lora_weights="pissa"), "altered base weights"),
        (Adapter(str(write_adapter(tmp_path / "other", tmp_path))), "wrong base model"),
        (adapter_in(tmp_path / "alpha", alpha_pattern={"(": 2}), "alpha_pattern"),
        (Adapter(str(engine.path)), "adapter"),
    ):
        with pytest.raises(EngineError, match=f"did not load: .*{reason}"):
            await scores(engine, adapter)
    assert len(await scores(engine, None)) == len(PROMPT) - 1


async def test_a_stored_prefix_is_not_used_for_new_weights_under_the_same_name(engine, tmp_path):
    async def cached(**settings):
        shutil.rmtree(tmp_path / "lora", ignore_errors=True)
        adapter, disk = adapter_in(tmp_path / "lora", **settings), Disk(tmp_path / "kv", 2**30)
        restarted = LlamaCppEngine(
            engine.path, context_length=256, max_sequences=1, threads=1, disk=disk
        )
        reply = await answer(restarted, request(range(1000, 1065), 1, adapter=adapter))
        await restarted.close()
        return reply.cached_tokens

    assert [await cached(strength=each) for each in (0.01, 0.01, 0.02)] == [0, 64, 0]
