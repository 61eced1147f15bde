"""How large a run is: the benchmark's model and load, and the time that a part may take."""

from dataclasses import dataclass, field

# How the command tells its tests the size, and where to leave their figures.
SIZE_VARIABLE, FOLDER_VARIABLE = "TOKENYARD_ACCEPT_SIZE", "TOKENYARD_ACCEPT_FOLDER"


@dataclass(frozen=True, slots=True)
class LlamaShape:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Size:
    name: str
    shape: LlamaShape
    streams: tuple[int, ...]
    tokens: int  # Of each answer, and roughly of each prompt.
    rounds: int
    limit_s: float  # For one part.
    api_servers: int = 4  # The peer's. With one, it would be too easy to beat.
    parts_at_once: int = 1
    aims_apply: bool = False
    engine_args: dict = field(default_factory=dict)  # For both servers.


# Tokenyard's own defaults on the CPU build, spelled out so that the peer has them too.
_ON_CPU = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 2**30}
_LLAMA_8B = LlamaShape(32, 4096, 14336, 32, 8, 128_256)
_SMOLLM2_135M = LlamaShape(30, 576, 1536, 9, 3, 49_152)
_TINY = LlamaShape(2, 128, 256, 2, 2, 2048)

SIZES = {
    size.name: size
    for size in (
        Size("gpu", _LLAMA_8B, (1, 32, 256), 128, rounds=5, limit_s=480, aims_apply=True),
        Size("cpu", _SMOLLM2_135M, (1, 16), 32, rounds=3, limit_s=1200, engine_args=_ON_CPU),
        Size(
            "small",
            _TINY,
            (1, 4),
            8,
            rounds=1,
            limit_s=1200,
            api_servers=2,
            parts_at_once=2,
            engine_args=_ON_CPU,
        ),
    )
}
