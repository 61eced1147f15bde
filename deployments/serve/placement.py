"""What routers and replicas ask Ray for."""

from typing import Any

from deployments.resolution import Hardware
from deployments.serve import names
from worker.loading import ReplicaSpec


def of_routers(hardware: Hardware) -> dict[str, Any]:
    if not hardware.pods:
        return {"ray_actor_options": {"num_cpus": 0}}
    return {
        "ray_actor_options": {"num_cpus": 0, "label_selector": {names.ROLE: "router"}},
        "max_replicas_per_node": 1,
    }


def of_replicas(spec: ReplicaSpec, hardware: Hardware) -> dict[str, Any]:
    if hardware.pods:
        # The group's pods hold one replica each, and their node selector picks the GPU type.
        actor = {
            "num_cpus": 0 if spec.gpus else spec.threads,
            "num_gpus": spec.gpus,
            "label_selector": {names.GROUP: names.worker_group(spec)},
        }
        return {"ray_actor_options": actor}
    cpus = 0 if hardware.embedded else spec.threads
    actor = {"num_cpus": cpus, "num_gpus": spec.gpus}
    needs: dict[str, float] = {"CPU": cpus, "GPU": spec.gpus}
    if spec.accelerator:
        actor["accelerator_type"] = spec.accelerator
        needs[f"accelerator_type:{spec.accelerator}"] = 0.001
    if spec.gpus < 2:
        return {"ray_actor_options": actor}
    # Tensor parallelism needs all of its GPUs on one node, reserved at once.
    bundle = {resource: amount for resource, amount in needs.items() if amount}
    return {
        "ray_actor_options": actor,
        "placement_group_bundles": [bundle],
        "placement_group_strategy": "STRICT_PACK",
    }
