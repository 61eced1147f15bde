"""Whether a cluster has the CPUs and GPUs for new replicas beside the old ones."""

from collections.abc import Mapping, Sequence

Resources = Mapping[str, float]


def without_room(wanted: Mapping[str, Sequence[Resources]], free: Sequence[Resources]) -> set[str]:
    """Of the pools that want these replicas, those that do not fit into what each node has free."""
    nodes, crowded = [dict(node) for node in free], set()
    for pool, replicas in wanted.items():
        trial = [dict(node) for node in nodes]
        if all(_place(replica, trial) for replica in replicas):
            nodes = trial
        else:
            crowded.add(pool)
    return crowded


def _place(replica: Resources, nodes: list[dict[str, float]]) -> bool:
    for node in nodes:
        if all(node.get(resource, 0) >= amount for resource, amount in replica.items()):
            node.update({resource: node[resource] - amount for resource, amount in replica.items()})
            return True
    return False
