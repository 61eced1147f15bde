"""Rotary position embeddings, and the ways of stretching them that llama.cpp reproduces."""

from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from worker.llamacpp.convert.architecture import Architecture, UnsupportedError
from worker.llamacpp.convert.tensors import Tensor

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
}
# Settings that may be spelt out, provided that they have the value that llama.cpp assumes.
_ASSUMED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def add_rope(
    writer: gguf.GGUFWriter, config: Mapping[str, Any], model: Architecture
) -> list[Tensor]:
    """Write the settings, and return any tensor that goes with them."""
    kind, rope = _settings(config)
    writer.add_rope_dimension_count(model.head_width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(int(rope[_ORIGINAL]))
    if kind != "llama3":
        return []
    if model.name != "llama":
        raise UnsupportedError(f"llama.cpp has no llama3 rope scaling for {model.name}")
    divisors = _llama3_divisors(rope, model.head_width)
    return [
        Tensor("rope_freqs.weight", divisors.shape, gguf.GGMLQuantizationType.F32, lambda: divisors)
    ]


def _settings(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    # transformers 5 gathers under `rope_parameters` what 4 kept in `rope_scaling` and beside it.
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        _ORIGINAL: config["max_position_embeddings"],
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _REQUIRED:
        raise UnsupportedError(f"its rope scaling is {kind!r}, not one of {', '.join(_REQUIRED)}")
    required = ("rope_theta", *_REQUIRED[kind])
    for key in required:
        if not isinstance(rope.get(key), int | float):
            raise UnsupportedError(f"its rope scaling has no valid {key}")
    for key in sorted(rope.keys() - {*required, "rope_type", "type", _ORIGINAL}):
        if rope[key] not in (None, _ASSUMED.get(key)):
            raise UnsupportedError(f"its rope scaling sets {key}")
    return kind, rope


def _llama3_divisors(rope: Mapping[str, Any], head_width: int) -> NDArray[np.float32]:
    """Slow waves are slowed by the whole factor, fast ones not at all, with a ramp between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_width, 2) / head_width)
    turns = rope[_ORIGINAL] * frequencies / (2 * np.pi)
    speed = np.interp(
        turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
    )
    return np.asarray(1 / speed, np.float32)
