"""Turns a resolved configuration into Serve applications, and applies them."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from cluster.board import PoolId
from cluster.config import Bounds, Config, ModelConfig, PoolConfig
from cluster.errors import ConfigError
from deployments.resolution import Hardware
from deployments.serve import names, placement
from deployments.serve.autoscaling import Policy
from deployments.serve.replica import PoolEntrance, ReplicaDeployment
from deployments.serve.request_router import ChosenReplicaRouter
from deployments.serve.router import RouterDeployment
from deployments.serve.survey import applications, read_group, serve_client
from worker.loading import ReplicaSpec, load_engine

REQUESTS_PER_ROUTER = 80

_COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.5,
    # A model that cannot load will not on the twentieth try either.
    "max_constructor_retry_count": 2,
}


def apply(config: Config, choices: Mapping[str, Any], hardware: Hardware) -> None:
    """Start what is new, update what has changed and delete what is gone. Waits for none of it."""
    targets = [
        _pool(config, model, pool, hardware) for model in config.models for pool in model.pools
    ]
    targets.append(_routers(config, choices, hardware))
    for name, application in applications().items():
        # Serve does not try a version again that it has given up on, and the cause may be gone.
        if (group := read_group(application)).failure and not group.processes:
            serve.delete(name)
    serve.run_many(
        targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
    for name in applications().keys() - {target.name for target in targets}:
        serve.delete(name, _blocking=False)


def applied_choices() -> dict[str, Any]:
    """The `choices` of the configuration that is running, if one is."""
    for deployment in applications().get(names.ROUTER_APP, {}).get("deployments", {}).values():
        return dict(deployment["deployment_config"]["user_config"]["choices"])
    return {}


def router_status() -> dict[str, Any]:
    """Wait until the routers have the configuration that was last applied, and ask one."""
    while True:
        group = read_group(applications()[names.ROUTER_APP])
        if group.failure:
            raise ConfigError(f"The router did not start: {group.failure}")
        if not group.updating:
            break
        time.sleep(0.2)
    serve_client().wait_for_proxies_serving()
    handle: Any = serve.get_app_handle(names.ROUTER_APP)
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)  # The command line has no event loop.
    status: dict[str, Any] = handle.status.remote().result()
    return status


def drain() -> None:
    """Stop taking requests, and wait for those under way."""
    serve.delete(names.ROUTER_APP, _blocking=False)
    while names.ROUTER_APP in applications():
        time.sleep(0.25)


def remove() -> None:
    for name in applications():
        serve.delete(name, _blocking=False)
    with suppress(ValueError):
        ray.kill(ray.get_actor(names.COORDINATOR, "serve"))


def _routers(config: Config, choices: Mapping[str, Any], hardware: Hardware) -> serve.RunTarget:
    deployment = serve.deployment(
        serve.ingress()(RouterDeployment),
        name=names.ROUTER,
        user_config={"config": config.model_dump(mode="json"), "choices": dict(choices)},
        # Each model's own queue is the bound, and it refuses in the API's shape.
        max_ongoing_requests=100_000,
        graceful_shutdown_timeout_s=config.limits.drain_timeout_s,
        **placement.of_routers(hardware),
        **_scaling(config.routers or Bounds(), None, REQUESTS_PER_ROUTER, PoolConfig()),
        **_COMMON,
    )
    return serve.RunTarget(_versioned(deployment, "").bind(), names.ROUTER_APP, "/")


def _pool(
    config: Config, model: ModelConfig, pool: PoolConfig, hardware: Hardware
) -> serve.RunTarget:
    spec, pool_id = ReplicaSpec.of(model, pool), (model.name, pool.label)
    deployment = serve.deployment(
        ReplicaDeployment,
        name=names.REPLICA,
        user_config={"stall_timeout_s": config.limits.stall_timeout_s},
        # Routers keep to the slots. The margin covers what they do not yet know of each other.
        max_ongoing_requests=2 * spec.sequence_limit + 2,
        graceful_shutdown_timeout_s=config.limits.drain_timeout_s,
        request_router_config=RequestRouterConfig.model_validate(
            {"request_router_class": ChosenReplicaRouter}
        ),
        **placement.of_replicas(spec, hardware),
        **_scaling(pool.replicas, pool_id, spec.max_sequences, pool),
        **_COMMON,
    )
    entrance = serve.deployment(
        PoolEntrance,
        autoscaling_config=AutoscalingConfig(min_replicas=0, max_replicas=1),
        ray_actor_options={"num_cpus": 0},
    )
    replicas = _versioned(deployment, repr(spec)).bind(spec, load_engine)
    application = _versioned(entrance, "").bind(replicas)
    return serve.RunTarget(application, names.pool_app(pool_id), route_prefix=None)


def _scaling(
    bounds: Bounds, pool: PoolId | None, slots: int | None, pace: PoolConfig
) -> dict[str, Any]:
    if bounds.min == bounds.max:
        return {"num_replicas": bounds.min}
    settings = {
        "pool": pool,
        "slots": slots,
        "minimum": bounds.min,
        "maximum": bounds.max,
        "up_after_s": pace.scale_up_after_s,
        "down_after_s": pace.scale_down_after_s,
    }
    autoscaling = AutoscalingConfig(
        min_replicas=bounds.min,
        max_replicas=bounds.max,
        policy=AutoscalingPolicy.model_validate(
            {"policy_function": Policy, "policy_kwargs": settings}
        ),
        metrics_interval_s=1,
        look_back_period_s=2,
        # The policy does its own waiting, so that what it logs is what happens.
        upscale_delay_s=0,
        downscale_delay_s=0,
    )
    return {"autoscaling_config": autoscaling}


def _versioned(deployment: Any, built_from: str) -> Any:
    """Serve keeps the replicas of a deployment whose version is unchanged."""
    digest = hashlib.sha256(f"{version('tokenyard')} {built_from}".encode()).hexdigest()
    return deployment.options(version=digest[:16], _internal=True)
