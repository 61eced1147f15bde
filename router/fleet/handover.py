"""Moves a running sequence off a replica that drains, once another has a slot for it."""

import time
from collections.abc import Callable
from contextlib import suppress

from cluster.errors import TokenyardError
from cluster.protocol.engine import EngineRequest, GenerateRequest
from router.fleet.admission import Admission, Assignment, QueuedRequest

_TRY_EVERY_S = 0.5


class Handover:
    """Until then the sequence runs on where it is, so a drain never makes it wait."""

    def __init__(
        self,
        admission: Admission,
        assignment: Assignment,
        request: EngineRequest,
        successor: Callable[[], QueuedRequest],
    ) -> None:
        self.reserved: QueuedRequest | None = None  # Its next slot, which the caller releases.
        self._admission = admission
        self._assignment = assignment
        self._request = request
        self._successor = successor
        self._next_try = 0.0

    @property
    def source(self) -> str:
        return self._assignment.balancer.pool.address(self._assignment.lease.replica)

    def consider(self) -> None:
        """Call it for each message. The stream then ends with an error, after its last token."""
        balancer, replica = self._assignment.balancer, self._assignment.lease.replica
        if balancer.is_listed(replica) or time.monotonic() < self._next_try:
            return
        self._next_try = time.monotonic() + _TRY_EVERY_S
        if not self.reserved and _can_move(self._request):
            with suppress(TokenyardError):  # No other pool can go on with it.
                if self._admission.try_acquire(queued := self._successor()):
                    self.reserved = queued
        if self.reserved:
            balancer.pool.interrupt(replica, self._request.id)


def _can_move(request: EngineRequest) -> bool:
    """An inspection has a cache of its own, and what Mirostat has learned is not in its tokens."""
    return isinstance(request, GenerateRequest) and not (
        request.inspection or request.sampling.mirostat
    )
