"""The architectures that can be converted: their sizes, and the tensors that each must have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import gguf

# llama.cpp's name for each `model_type`.
_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# These hold one of those, and a vision tower.
VISION_TYPES = ("idefics3", "smolvlm")
# transformers leaves its defaults out of a nested config.
_LLAMA_DEFAULTS = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


class UnsupportedError(Exception):
    """The GGUF would not compute what the checkpoint does. The message completes "as ..."."""


@dataclass(frozen=True, slots=True)
class Weight:
    source: str  # Its name in the checkpoint, less a leading "model.text_model." or the like.
    shape: tuple[int, ...]
    # transformers rotates the two halves of a head against each other, and llama.cpp's Llama
    # rotates neighbours. If set, this many heads have their rows interleaved to match.
    interleaved_heads: int = 0
    exact: bool = False  # llama.cpp takes it in float32 alone.


def with_bias(source: str, *shape: int) -> Iterator[Weight]:
    yield Weight(f"{source}.weight", shape)
    yield Weight(f"{source}.bias", shape[:1])


def gguf_name(architecture: str, layers: int, source: str) -> str:
    """llama.cpp's name for a tensor of a checkpoint."""
    names, suffixes = _tensor_names(architecture, layers), (".weight", ".bias")
    if name := names.get_name(f"model.{source}", suffixes) or names.get_name(source, suffixes):
        return name
    raise UnsupportedError(f"llama.cpp has no use for its tensor {source}")


@cache
def _tensor_names(architecture: str, layers: int) -> gguf.TensorNameMap:
    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(by_name[architecture], layers)


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the language model, which a model that sees has inside its own."""
    if config.get("model_type") not in VISION_TYPES:
        return config
    outer = {key: config.get(key) for key in ("tie_word_embeddings", "quantization_config")}
    return _LLAMA_DEFAULTS | (config.get("text_config") or {}) | outer


@dataclass(frozen=True)
class Transformer:
    """The sizes that a decoder and an encoder both have."""

    vocabulary: int
    context: int
    layers: int
    width: int
    feed_forward: int
    heads: int
    norm_epsilon: float

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self.context)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)


@dataclass(frozen=True)
class Architecture(Transformer):
    # Some checkpoints store what can be derived: a tied head, or the rotary frequencies.
    # A vision tower goes in a file of its own.
    spare: ClassVar[str] = r"lm_head\.weight|.*rotary_emb\.inv_freq|(vision_model|connector)\..*"

    name: str
    kv_heads: int
    head_width: int
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        _check_supported(config)
        width, heads = size_in(config, "hidden_size"), size_in(config, "num_attention_heads")
        kind = config["model_type"]
        model = cls(
            name=_NAMES[kind],
            vocabulary=size_in(config, "vocab_size"),
            context=_context(config),
            layers=size_in(config, "num_hidden_layers"),
            width=width,
            feed_forward=size_in(config, "intermediate_size"),
            heads=heads,
            kv_heads=size_in(config, "num_key_value_heads", heads),
            head_width=size_in(config, "head_dim", 128 if kind == "qwen3" else width // heads),
            norm_epsilon=number_in(config, "rms_norm_eps", 1e-6),
            tied=bool(config.get("tie_word_embeddings")),
            attention_bias=kind == "llama" and bool(config.get("attention_bias")),
            mlp_bias=kind == "llama" and bool(config.get("mlp_bias")),
        )
        if kind == "qwen2" and model.head_width * heads != width:
            raise UnsupportedError("its head_dim is not hidden_size / num_attention_heads")
        return model

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary)
        super().describe(writer)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)

    def weights(self) -> Iterator[Weight]:
        yield Weight("embed_tokens.weight", (self.vocabulary, self.width))
        for layer in range(self.layers):
            yield from self._layer(f"layers.{layer}")
        yield Weight("norm.weight", (self.width,))
        if not self.tied:
            yield Weight("lm_head.weight", (self.vocabulary, self.width))

    def _layer(self, layer: str) -> Iterator[Weight]:
        width, inner = self.width, self.feed_forward
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        q_heads, k_heads = (self.heads, self.kv_heads) if self.name == "llama" else (0, 0)
        qkv_bias = self.attention_bias or self.name == "qwen2"
        for source, shape, bias, heads in (
            ("self_attn.q_proj", (queries, width), qkv_bias, q_heads),
            ("self_attn.k_proj", (keys, width), qkv_bias, k_heads),
            ("self_attn.v_proj", (keys, width), qkv_bias, 0),
            ("self_attn.o_proj", (width, queries), self.attention_bias, 0),
            ("mlp.gate_proj", (inner, width), self.mlp_bias, 0),
            ("mlp.up_proj", (inner, width), self.mlp_bias, 0),
            ("mlp.down_proj", (width, inner), self.mlp_bias, 0),
        ):
            yield Weight(f"{layer}.{source}.weight", shape, heads)
            if bias:
                yield Weight(f"{layer}.{source}.bias", shape[:1], heads)
        for norm in "input_layernorm", "post_attention_layernorm":
            yield Weight(f"{layer}.{norm}.weight", (width,))
        for norm in ("q_norm", "k_norm") if self.name == "qwen3" else ():
            yield Weight(f"{layer}.self_attn.{norm}.weight", (self.head_width,))


def _check_supported(config: Mapping[str, Any]) -> None:
    if (kind := config.get("model_type")) not in _NAMES:
        known = ", ".join([*_NAMES, "bert", *VISION_TYPES])
        raise UnsupportedError(f"its architecture is {kind!r}, not one of {known}")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise UnsupportedError("its attention is not causal")
    if config.get("quantization_config") or config.get("quantization"):
        raise UnsupportedError("it is already quantized")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsupportedError(f"its activation is {activation!r}, not 'silu'")


def size_in(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if not isinstance(value, int) or not 0 < value < 2**31:
        raise UnsupportedError(f"its config.json has no valid {key}")
    return value


def number_in(config: Mapping[str, Any], key: str, default: float) -> float:
    if not isinstance(value := config.get(key, default), int | float):
        raise UnsupportedError(f"its config.json has no valid {key}")
    return value


def _context(config: Mapping[str, Any]) -> int:
    """llama.cpp has no sliding window for these models, so it is right only within the first."""
    context = size_in(config, "max_position_embeddings")
    if config["model_type"] == "mistral" or config.get("use_sliding_window"):
        return min(context, config.get("sliding_window", 4096) or context)
    return context
