"""How much room vLLM makes for adapters. It reserves it all as it starts, for every layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from cluster.errors import ModelError
from cluster.models.files import read_json
from cluster.models.lora import CONFIG, WEIGHTS

RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others, but for two below these.
_PROJECTIONS = frozenset(
    f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")
)
_EMBEDDINGS = frozenset({"embed_tokens", "lm_head", "embeddings", "word_embeddings", "wte"})
_UNUSABLE = (
    ModelError,
    OSError,
    SafetensorError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True, slots=True)
class LoraCapacity:
    """The default is for adapters that are not known yet."""

    rank: int = 64
    modules: tuple[str, ...] = ()  # The layers besides the usual projections and the experts.
    expert_rank: int = 0
    # A slot with room in every expert takes gigabytes, so there are no more of those than adapters.
    expert_slots: int = 0

    @classmethod
    def of(cls, folders: Iterable[Path], max_adapters: int) -> Self | None:
        """What these PEFT adapters need. One that vLLM could never load fails its own requests."""
        needs = [need for need in map(cls._of_one, folders) if need]
        if not needs:
            return None
        expert_rank = max(need.expert_rank for need in needs)
        return cls(
            rank=max(need.rank for need in needs),
            modules=tuple(sorted({name for need in needs for name in need.modules})),
            expert_rank=expert_rank,
            expert_slots=min(max_adapters, len(needs)) if expert_rank else 0,
        )

    @classmethod
    def _of_one(cls, folder: Path) -> Self | None:
        try:
            config = read_json(folder / CONFIG)
            highest = max([config["r"], *(config.get("rank_pattern") or {}).values()])
            rank = min(step for step in RANKS if step >= highest)
            with safe_open(folder / WEIGHTS, "numpy") as file:
                names = list(file.keys())
        except _UNUSABLE:
            return None
        layers = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
        experts = {layer for layer in layers if "experts" in layer.split(".")}
        modules = {layer.rpartition(".")[2] for layer in layers - experts} - _PROJECTIONS
        return cls(rank, tuple(sorted(modules)), rank if experts else 0)

    def holds(self, other: Self) -> bool:
        return (
            self.rank >= other.rank
            and set(self.modules) >= set(other.modules)
            and self.expert_rank >= other.expert_rank
            and self.expert_slots >= other.expert_slots
        )

    def slots(self, max_adapters: int) -> int:
        return min(max_adapters, self.expert_slots or max_adapters)

    @property
    def embeddings(self) -> bool:
        return not _EMBEDDINGS.isdisjoint(self.modules)

    def arguments(self, model: Path, slots: int, engine_args: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults for `AsyncEngineArgs`, some of which only newer releases have."""
        arguments: dict[str, Any] = {
            "enable_lora": True,
            "max_loras": slots,
            "max_lora_rank": self.rank,
            "enable_lora_embedding_modules": self.embeddings,
        }
        if not self.expert_rank and _has_experts(model):
            # Room in every expert would take 53 GB on Qwen3-30B-A3B, at rank 64 and 8 slots.
            arguments["lora_target_modules"] = sorted({*_PROJECTIONS, *self.modules})
        elif 0 < self.expert_rank < engine_args.get("max_lora_rank", self.rank):
            arguments["max_expert_lora_rank"] = self.expert_rank
        return arguments


def _has_experts(model: Path) -> bool:
    config = read_json(model / "config.json")
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    return any(part.get(key) for part in parts for key in _EXPERT_COUNTS)
