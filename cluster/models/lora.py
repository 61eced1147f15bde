"""From an adapter's `source` to its files on this machine, if they hold a plain LoRA adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from cluster.errors import ModelError
from cluster.models.files import Progress, fetch, fetch_named, read_json, silent
from cluster.models.gguf_header import read_header
from cluster.protocol.engine import Adapter

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_MERGE = "merge it into the model with PEFT's merge_and_unload, and serve the result"
_ALTERED = "If the model's source holds the altered weights already, set init_lora_weights to true"
# Values of `init_lora_weights` under which PEFT leaves the model's own weights as they are.
_HARMLESS_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica")
# These take a low-rank part out of the model's weights. PEFT can fold that into the adapter as
# it saves, and then writes `true`.
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "lora_ga")
# Each makes the adapter more than a low-rank sum on the model's own layers.
_UNMERGEABLE = ("use_qalora", "arrow_config", "alora_invocation_tokens")
_VARIANTS = ("use_dora", "use_bdlora", "kasa_config", "layer_replication", *_UNMERGEABLE)


def fetch_adapter(adapter: Adapter, progress: Progress = silent) -> Path:
    """A GGUF file, or a folder in PEFT's layout. It blocks while it downloads."""
    if adapter.is_gguf:
        path = fetch(adapter.source, adapter.revision, weights=True, progress=progress).path
        _check_gguf(path)
        return path
    remedy = "name a LoRA adapter that PEFT saved as safetensors, or a GGUF file"
    config, _ = fetch_named(adapter.source, adapter.revision, [CONFIG, WEIGHTS], remedy, progress)
    _check_peft(read_json(config))
    return config.parent


def _check_peft(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"its peft_type is {kind!r:.40}, and only LoRA is served: {_MERGE}")
    for variant in _VARIANTS:
        # A variant's settings may be an empty object, which still turns it on.
        if config.get(variant) or config.get(variant) == {}:
            remedy = "train it as plain LoRA" if variant in _UNMERGEABLE else _MERGE
            raise ModelError(f"it sets {variant}, and only plain LoRA is served: {remedy}")
    init = str(config.get("init_lora_weights")).lower()
    if init.startswith(_CONVERTIBLE_INITS):
        raise ModelError(
            f"its init_lora_weights is {init!r:.40}, so it was trained on altered base weights: "
            "save it as plain LoRA with PEFT's save_pretrained(..., "
            f"path_initial_model_for_weight_conversion=...), or {_MERGE}. {_ALTERED}"
        )
    if init not in _HARMLESS_INITS:
        raise ModelError(
            f"its init_lora_weights is {init!r:.40}, which is not known to leave the base weights "
            f"as they are: {_MERGE}. {_ALTERED}"
        )


def _check_gguf(path: Path) -> None:
    if read_header(path).get("general.type") != "adapter":
        raise ModelError(f"{path} is not an adapter: name a LoRA adapter's GGUF file")
    if GGUFReader(path).get_field("adapter.alora.invocation_tokens"):
        raise ModelError(
            "it is an activated LoRA, which applies only after its invocation tokens, and only "
            "plain LoRA is served"
        )
