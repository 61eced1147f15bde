"""Sizes vLLM's room for adapters, so that a pool restarts only for one that does not fit."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cluster.config.engines import ENGINES
from cluster.config.schema import Config, ModelConfig, PoolConfig
from cluster.errors import ModelError
from cluster.models.lora import fetch_adapter
from cluster.protocol.engine import Adapter
from worker.lora_capacity import RANKS, LoraCapacity
from worker.replica_spec import ReplicaSpec


def lora_choices(config: Config, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A capacity for each vLLM pool with adapters: the running one, for as long as all fit."""
    choices = {}
    for model in config.models:
        for pool in model.pools:
            if ENGINES[pool.engine].reserves_for_adapters and model.adapters is not None:
                running, needed = _chosen(earlier, model, pool), _needed(model, pool)
                fits = running and (needed is None or running.holds(needed))
                capacity = (running if fits else needed) or LoraCapacity()
                choices[_key(model, pool)] = asdict(capacity) | {"modules": [*capacity.modules]}
    return choices


def spec_with_lora(model: ModelConfig, pool: PoolConfig, choices: Mapping[str, Any]) -> ReplicaSpec:
    return replace(ReplicaSpec.of(model, pool), lora=_chosen(choices, model, pool))


def _key(model: ModelConfig, pool: PoolConfig) -> str:
    return f"lora {model.name} {pool.label} {model.source}"


def _chosen(
    choices: Mapping[str, Any], model: ModelConfig, pool: PoolConfig
) -> LoraCapacity | None:
    fields = choices.get(_key(model, pool))
    return LoraCapacity(**fields | {"modules": tuple(fields["modules"])}) if fields else None


def _needed(model: ModelConfig, pool: PoolConfig) -> LoraCapacity | None:
    needed = LoraCapacity.of(_folders(model), pool.max_adapters)
    if needed and "max_lora_rank" in pool.engine_args:
        # The user's rank holds, so a restart would gain nothing.
        return replace(needed, rank=RANKS[0])
    return needed


def _folders(model: ModelConfig) -> Iterator[Path]:
    for given in (model.adapters or {}).values():
        if not (adapter := Adapter(given.source, given.revision)).is_gguf:
            with suppress(ModelError):  # It fails its own requests, with this error.
                yield fetch_adapter(adapter)
