"""Serve's request-router hook, which runs inside each of our routers.

Serve pickles this module by value, so it keeps no state: that lives in `remote_pool`.
"""

from ray.serve.request_router import PendingRequest, RunningReplica

from deployments.ray_internals import PerCallRouter
from deployments.serve.remote_pool import report_replicas


class ChosenReplicaRouter(PerCallRouter):
    """Sends a call to the replica that `router.fleet` chose, or else where Serve's default does."""

    # Serve's 0.1 s takes a replica with busy cores for an absent one, at the cost of its cache.
    queue_len_response_deadline_s = 1.0

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        chosen = pending_request.kwargs.get("replica") if pending_request else None
        first = [r for r in candidate_replicas if r.replica_id.unique_id == chosen]
        return [first, *await super().choose_replicas(candidate_replicas, pending_request)]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        report_replicas(self.app_name, replicas)
