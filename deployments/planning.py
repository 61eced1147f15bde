"""What applying one configuration over another does."""

from collections.abc import Iterator
from dataclasses import asdict

from cluster.config.engines import ENGINES
from cluster.config.schema import Bounds, Config, ModelConfig, PoolConfig
from cluster.control.peer_sync import PoolId
from deployments.resolution import Hardware, Resolver
from worker.replica_spec import ReplicaSpec

# These shape the replicas. The rest of a model lives in the routers alone.
_NOT_ROUTER_SETTINGS = {"pools", "source", "revision", "context_length", "trust_remote_code"}


def describe_change(old: Config, new: Config) -> list[str]:
    before, after = _pools(old), _pools(new)
    lines = []
    for pool in before | after:
        verb, detail = _pool_change(before.get(pool), after.get(pool))
        lines.append(f"{verb:8} {pool[0]} ({pool[1]}){': ' + detail if detail else ''}")
    if changed := list(_router_changes(old, new)):
        lines.append(f"{'update':8} routers, in place: {', '.join(changed)}")
    if old.responses.store != new.responses.store:
        lines.append("Stored responses stay in the old responses.store, and will not be found.")
    adapters = {model.name: model.adapters for model in old.models}
    lines += [
        f"{model.name}: a vLLM pool also restarts if a new adapter needs more room than it has."
        for model in new.models
        if model.adapters and adapters.get(model.name) not in (None, model.adapters)
        if any(p.engine == "auto" or ENGINES[p.engine].reserves_for_adapters for p in model.pools)
    ]
    (old_min, old_max), (new_min, new_max) = _gpus(before), _gpus(after)
    lines.append(
        f"GPUs: {new_min - old_min:+} at the least ({old_min} to {new_min}), "
        f"{new_max - old_max:+} at full scale ({old_max} to {new_max}). "
        "A restart starts new replicas before it stops old ones where there is room, "
        "and otherwise waits for the GPUs of the ones that it replaces."
    )
    if new.routers is None and new_max != old_max:
        lines.append(
            "The number of routers follows the GPUs, and may change: set routers to fix it."
        )
    if any(p.engine == "auto" and p.gpus is None for model in new.models for p in model.pools):
        lines.append("A pool with engine auto is counted as llamacpp unless it sets gpus.")
    return lines


_Pool = tuple[ReplicaSpec, PoolConfig]


def _pools(config: Config) -> dict[PoolId, _Pool]:
    # A running cluster keeps the commits and threads that it chose, so neither is looked up.
    resolver = Resolver(Hardware(False, cores=0, gpus=0), pin=lambda _, revision: revision)
    return {
        (model.name, pool.label): (ReplicaSpec.of(model, pool), pool)
        for model in resolver.resolve(config).models
        for pool in model.pools
    }


def _pool_change(before: _Pool | None, after: _Pool | None) -> tuple[str, str]:
    if after is None:
        return "stop", ""
    if before is None:
        return "start", f"{_range(after[1].replicas)} replica(s)"
    old, new = asdict(before[0]), asdict(after[0])
    changed = [key for key in old if old[key] != new[key]]
    if changed:
        shown = [key for key in changed if key != "weights_id"] or changed
        return "restart", ", ".join(f"{key} {old[key]} -> {new[key]}" for key in shown)
    if before[1].replicas != after[1].replicas:
        return "rescale", f"{_range(before[1].replicas)} -> {_range(after[1].replicas)} replica(s)"
    return ("keep", "") if before[1] == after[1] else ("update", "in place")


def _router_changes(old: Config, new: Config) -> Iterator[str]:
    yield from (key for key in Config.model_fields if key != "models" and _differs(old, new, key))
    earlier = {model.name: model for model in old.models}
    for model in new.models:
        if before := earlier.get(model.name):
            keys = (key for key in ModelConfig.model_fields if key not in _NOT_ROUTER_SETTINGS)
            yield from (f"{model.name}.{key}" for key in keys if _differs(before, model, key))


def _differs(old: object, new: object, key: str) -> bool:
    return bool(getattr(old, key) != getattr(new, key))


def _gpus(pools: dict[PoolId, _Pool]) -> tuple[int, int]:
    return (
        sum(spec.gpus * pool.replicas.min for spec, pool in pools.values()),
        sum(spec.gpus * pool.replicas.max for spec, pool in pools.values()),
    )


def _range(bounds: Bounds) -> str:
    return str(bounds.min) if bounds.min == bounds.max else f"{bounds.min} to {bounds.max}"
