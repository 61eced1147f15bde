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
        tables = {"word": self.vocabulary, "position": self.context, "token_type": self.segments}
        for kind, rows in tables.items():
            source = f"embeddings.{kind}_embeddings.weight"
            yield Weight(source, (rows, width), exact=kind != "word")
        yield from with_bias("embeddings.LayerNorm", width)
        for layer in range(self.layers):
            for source, shape in (
                ("attention.self.query", (width, width)),
                ("attention.self.key", (width, width)),
                ("attention.self.value", (width, width)),
                ("attention.output.dense", (width, width)),
                ("attention.output.LayerNorm", (width,)),
                ("intermediate.dense", (inner, width)),
                ("output.dense", (width, inner)),
                ("output.LayerNorm", (width,)),
            ):
                yield from with_bias(f"encoder.layer.{layer}.{source}", *shape)
