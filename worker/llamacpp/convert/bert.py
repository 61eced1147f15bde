"""BERT, the encoder of most small embedding models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import gguf

from worker.llamacpp.convert.architecture import (
    Transformer,
    UnsupportedError,
    Weight,
    number_in,
    size_in,
    with_bias,
)


@dataclass(frozen=True)
class Bert(Transformer):
    name: ClassVar[str] = "bert"
    # The heads of pre-training, and a buffer.
    spare: ClassVar[str] = r"(pooler|cls)\..*|embeddings\.position_ids"

    segments: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        assumed = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
        for key, value in assumed.items():
            if config.get(key, value) != value:
                raise UnsupportedError(f"its {key} is {config[key]!r}, not {value!r}")
        return cls(
            vocabulary=size_in(config, "vocab_size"),
            context=size_in(config, "max_position_embeddings"),
            layers=size_in(config, "num_hidden_layers"),
            width=size_in(config, "hidden_size"),
            feed_forward=size_in(config, "intermediate_size"),
            heads=size_in(config, "num_attention_heads"),
            segments=size_in(config, "type_vocab_size", 2),
            norm_epsilon=number_in(config, "layer_norm_eps", 1e-12),
        )

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_layer_norm_eps(self.norm_epsilon)
        writer.add_token_type_count(self.segments)
        writer.add_causal_attention(False)

    def weights(self) -> Iterator[Weight]:
        width, inner = self.width, self.feed_forward
        for source, name, rows in (
            ("word", "token_embd", self.vocabulary),
            ("position", "position_embd", self.context),
            ("token_type", "token_types", self.segments),
        ):
            old = f"embeddings.{source}_embeddings.weight"
            yield Weight(old, f"{name}.weight", (rows, width), exact=source != "word")
        yield from with_bias("embeddings.LayerNorm", "token_embd_norm", width)
        for layer in range(self.layers):
            for source, name, shape in (
                ("attention.self.query", "attn_q", (width, width)),
                ("attention.self.key", "attn_k", (width, width)),
                ("attention.self.value", "attn_v", (width, width)),
                ("attention.output.dense", "attn_output", (width, width)),
                ("attention.output.LayerNorm", "attn_output_norm", (width,)),
                ("intermediate.dense", "ffn_up", (inner, width)),
                ("output.dense", "ffn_down", (width, inner)),
                ("output.LayerNorm", "layer_output_norm", (width,)),
            ):
                yield from with_bias(
                    f"encoder.layer.{layer}.{source}", f"blk.{layer}.{name}", *shape
                )
