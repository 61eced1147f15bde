"""vLLM's room for adapters: what the adapters need, and when a pool restarts for more."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from cluster.config.schema import Config
from deployments.lora import lora_choices, spec_with_lora
from worker.lora_capacity import LoraCapacity

ATTENTION = "model.layers.0.self_attn.q_proj.lora_A.weight"
EXPERT = "model.layers.0.mlp.experts.7.up_proj.lora_A.weight"
STACKED_EXPERTS = "model.layers.0.mlp.experts.base_layer.lora_A.weight"
EMBEDDING = "model.embed_tokens.lora_embedding_A"


@pytest.fixture
def adapter(tmp_path_factory):
    def write(rank, *names, **settings):
        folder = tmp_path_factory.mktemp("adapter")
        tensors = {f"base_model.model.{name}": np.zeros((1, 1)) for name in names or [ATTENTION]}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": rank, **settings}))
        return folder

    return write


@pytest.fixture
def apply():
    """Gives the spec of the pool, which restarts when that changes."""
    running = {}

    def applied(*folders, **pool):
        adapters = {f"a{number}": str(folder) for number, folder in enumerate(folders)}
        model = {"name": "m", "source": "m", "adapters": adapters}
        config = Config(models=[model | {"pools": [{"engine": "vllm", **pool}]}])
        running.update(json.loads(json.dumps(lora_choices(config, running))))
        return spec_with_lora(config.models[0], config.models[0].pools[0], running)

    return applied


def test_a_pool_restarts_only_for_an_adapter_that_does_not_fit(apply, adapter):
    first = apply(adapter(24))
    assert first.lora == LoraCapacity(rank=32)
    assert apply(adapter(24), adapter(32), adapter(4)) == first
    assert apply(adapter(4)) == apply() == first
    assert apply(adapter(4, rank_pattern={"q_proj": 40})).lora == LoraCapacity(rank=64)
    assert apply(adapter(4, EMBEDDING)).lora == LoraCapacity(16, ("embed_tokens",))


def test_room_that_was_made_ahead_takes_the_usual_adapters(apply, adapter):
    assert apply() == apply(adapter(64), adapter(8))


def test_the_users_own_rank_spares_a_restart(apply, adapter):
    settings = {"engine_args": {"max_lora_rank": 128}}
    assert apply(adapter(8), **settings) == apply(adapter(128), **settings)


def test_an_adapter_that_cannot_load_sizes_nothing(apply, adapter, tmp_path):
    cut = adapter(128)
    (cut / "adapter_model.safetensors").write_bytes(b"cut")
    broken = [cut, adapter(1024), adapter("big"), adapter(8, rank_pattern=[1]), tmp_path / "a.gguf"]
    assert apply(adapter(8), *broken, tmp_path / "absent").lora == LoraCapacity(rank=16)


@pytest.mark.parametrize("config", [{"num_experts": 128}, {"text_config": {"num_experts": 8}}])
def test_experts_get_no_room_unless_an_adapter_changes_them(apply, adapter, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    lora = apply(adapter(64, ATTENTION, EMBEDDING)).lora
    arguments = lora.arguments(tmp_path, lora.slots(8), {})
    assert {"q_proj", "o_proj", "embed_tokens"} <= set(arguments["lora_target_modules"])
    assert "experts" not in arguments["lora_target_modules"]
    assert (arguments["max_loras"], arguments["enable_lora_embedding_modules"]) == (8, True)


@pytest.mark.parametrize("layer", [EXPERT, STACKED_EXPERTS])
def test_experts_get_their_own_rank_and_a_slot_for_each_adapter(apply, adapter, tmp_path, layer):
    (tmp_path / "config.json").write_text('{"num_experts": 128}')
    lora = apply(adapter(64), adapter(8, layer)).lora
    assert lora.arguments(tmp_path, lora.slots(8), {}) == {
        "enable_lora": True,
        "max_loras": 2,
        "max_lora_rank": 64,
        "max_expert_lora_rank": 16,
        "enable_lora_embedding_modules": False,
    }


def test_every_layer_of_a_dense_model_gets_room(tmp_path):
    assert "lora_target_modules" not in LoraCapacity().arguments(tmp_path, 8, {})
