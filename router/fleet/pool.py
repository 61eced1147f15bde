"""A pool of replicas, as the router needs to see it."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from cluster.protocol.engine import EngineRequest
from cluster.protocol.replica import Replica, ReplicaMessage
from cluster.tracing import Trace


class Pool(Protocol):
    # Those that take requests now. The pool replaces the sequence and never changes it.
    replicas: Sequence[Replica]
    # Why the pool cannot start, if it has given up.
    failure: str | None
    last_loss: str | None  # Which replicas last went without being told to, and when.

    def watch(self, changed: Callable[[], None]) -> None:
        """Call the bound method `changed`, while its object lives, when the above change."""

    def wake(self) -> None:
        """Ask for a replica, without waiting for it."""

    def address(self, replica: str) -> str:
        """By which other replicas ask it for its cache."""
        ...

    def interrupt(self, replica: str, request_id: str) -> None:
        """Ask for `Engine.interrupt`, even of a replica that drains, without waiting for it."""

    def run(
        self, request: EngineRequest, replica: str | None, trace: Trace | None
    ) -> AsyncGenerator[ReplicaMessage, None]:
        """Run it on that replica if it can be reached, or on any. Closing cancels the work."""
        ...
