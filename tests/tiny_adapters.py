"""Random LoRA adapters in PEFT's layout, strong enough to change a model's answers."""

import json

import numpy as np
from safetensors.numpy import save_file

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


def write_adapter(folder, base, *, seed=0, rank=4, strength=0.05, targets=None, **settings):
    """`base` is the folder of a model of Llama's shape. `settings` go into the adapter's config."""
    config = json.loads((base / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {
        "q_proj": (queries, width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, queries),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
    }
    targets = targets or (*ATTENTION, *FEED_FORWARD)
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for target in targets:
            part = "self_attn" if target in ATTENTION else "mlp"
            name = f"base_model.model.model.layers.{layer}.{part}.{target}"
            rows, columns = shapes[target]
            for half, shape in ("A", (rank, columns)), ("B", (rows, rank)):
                values = random.normal(0, strength, shape).astype(np.float32)
                tensors[f"{name}.lora_{half}.weight"] = values
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    defaults = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    settings = defaults | {"target_modules": list(targets)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
