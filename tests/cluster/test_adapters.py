"""Which adapters are plain LoRA. PEFT itself is the reference."""

import json

import gguf
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from cluster.config.schema import Config
from cluster.errors import ModelError
from cluster.models.lora import CONFIG, WEIGHTS, fetch_adapter
from cluster.protocol.engine import Adapter
from deployments.checking import check_config
from tests.tiny_models import write_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "model"
    write_model(folder, dtype="float32")
    return lambda: AutoModelForCausalLM.from_pretrained(folder)


def adapted(model, init):
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=init))


def weights(model):
    return model.model.layers[0].self_attn.q_proj.weight


def configured(folder, **settings):
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA"} | settings))
    (folder / WEIGHTS).touch()
    return Adapter(str(folder))


@pytest.mark.parametrize(
    "init", [True, False, "gaussian", "orthogonal", "pissa", "pissa_niter_2", "olora", "OLoRA"]
)
def test_an_adapter_is_refused_exactly_if_peft_altered_its_base(base, tmp_path, init):
    model = adapted(base(), init)
    model.save_pretrained(tmp_path)
    if torch.equal(weights(model.unload()), weights(base())):
        assert fetch_adapter(Adapter(str(tmp_path))) == tmp_path
    else:
        with pytest.raises(ModelError, match="path_initial_model_for_weight_conversion"):
            fetch_adapter(Adapter(str(tmp_path)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_remedy_gives_an_adapter_that_is_taken_and_right(base, tmp_path):
    model, start, saved = adapted(base(), "pissa"), tmp_path / "start", tmp_path / "saved"
    model.save_pretrained(start)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter += 0.1
    model.save_pretrained(saved, path_initial_model_for_weight_conversion=str(start))
    served = PeftModel.from_pretrained(base(), fetch_adapter(Adapter(str(saved))))
    assert torch.allclose(
        weights(served.merge_and_unload()), weights(model.merge_and_unload()), atol=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": init} for init in ("corda", "lora_ga", "loftq", "next_years")),
        {"use_dora": True},
        {"kasa_config": {}},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"peft_type": "ADALORA"},
    ],
    ids=str,
)
def test_validation_names_the_adapter_and_its_setting(tmp_path, settings):
    adapters = {"hub": "acme/never-asked-for", "sql": configured(tmp_path, **settings).source}
    config = Config(models=[{"name": "chat", "source": "acme/model", "adapters": adapters}])
    with pytest.raises(ModelError, match=rf"models\[0\].adapters.sql: .*{next(iter(settings))}"):
        check_config(config)


def test_the_settings_that_peft_writes_for_plain_lora_are_taken(tmp_path):
    plain = {"init_lora_weights": "eva", "loftq_config": {}, "kasa_config": None, "use_dora": False}
    assert fetch_adapter(configured(tmp_path, **plain)) == tmp_path


def test_an_activated_lora_is_refused_as_gguf_too(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "alora.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_array(gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS, [1, 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match="activated LoRA"):
        fetch_adapter(Adapter(str(tmp_path / "alora.gguf")))
