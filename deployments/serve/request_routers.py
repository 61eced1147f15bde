"""Serve's request-router hook, which runs inside each of our routers.

Serve pickles this module by value, so it keeps no state: that lives in `remote_pool`.
"""

from typing import Any

from ray.serve._private.request_router.pow_2_router import PowerOfTwoChoicesRequestRouter
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from deployments.serve.remote_pool import report_replicas


class PrefixRouter(RequestRouter):
    """Sends a call to the replica that `router.fleet` chose, or failing that to any other."""

    # Serve's 0.1 s takes a replica with busy cores for an absent one, at the cost of its cache.
    queue_len_response_deadline_s = 1.0

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        chosen = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            chosen = pending_request.kwargs.get("replica")
        first = [r for r in candidate_replicas if r.replica_id.unique_id == chosen]
        return [first, candidate_replicas]

    def update_replicas(self, replicas: list[RunningReplica]) -> Any:
        super().update_replicas(replicas)
        report_replicas(self.app_name, replicas)


class LoadRouter(PowerOfTwoChoicesRequestRouter):
    """Serve's default: the less busy of two random replicas."""

    def update_replicas(self, replicas: list[RunningReplica]) -> Any:
        super().update_replicas(replicas)
        report_replicas(self.app_name, replicas)
