"""A pool of replicas, as the router needs to see it."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cluster.protocol.engine import EngineInfo, Request, TokenBatch


@dataclass(frozen=True, slots=True)
class Replica:
    id: str
    info: EngineInfo
    slots: int  # Sequences that it runs at once.
    weights_id: str  # See `ModelConfig.weights_id`.


class Pool(Protocol):
    # Those that take requests now. The pool replaces the sequence and never changes it.
    replicas: Sequence[Replica]
    # Why the pool cannot start, if it has given up.
    failure: str | None

    def watch(self, changed: Callable[[], None]) -> None:
        """Call the bound method `changed`, while its object lives, when the above change."""

    def wake(self) -> None:
        """Ask for a replica, without waiting for it."""

    def generate(self, request: Request, replica: str | None) -> AsyncGenerator[TokenBatch, None]:
        """As `Engine.generate`, on that replica if it can be reached, or on any.

        A replica with no token to send sends empty batches, to show that it lives.
        """
        ...
