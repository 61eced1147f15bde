"""What routers, replicas and engines agree on about KV caches."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, Protocol

# `max_tokens` is the rest of the context unless a client sets it, and few answers come near that.
# So a sequence has room kept for its next tokens alone, and the engine preempts if that is short.
GROWTH_TOKENS = 128


def growth(tokens_left: int) -> int:
    """The room to keep for a sequence that may yet generate this many tokens."""
    return max(0, min(tokens_left, GROWTH_TOKENS))


class Tier(IntEnum):
    """Where a replica has a block, the nearest first."""

    ENGINE = 0  # The KV cache that the model computes with.
    MEMORY = 1
    DISK = 2


Store = Literal["memory", "disk"]
Source = Literal["memory", "disk", "peer"]
# A file that is damaged or foreign, a write that failed, a peer that did not answer, and a block
# that was listed but has gone or does not fit the engine.
Fault = Literal["read", "write", "peer", "load"]


@dataclass(frozen=True, slots=True)
class CacheStats:
    stored_bytes: Mapping[Store, int] = field(default_factory=dict)
    # These count from the engine's start.
    loaded_tokens: Mapping[Source, int] = field(default_factory=dict)
    faults: Mapping[Fault, int] = field(default_factory=dict)


# Takes another replica's address and a question for its `PrefixCache.answer`, and gives the answer.
# Large answers travel through Ray's object store. Any failure is an `UnavailableError`.
AskPeer = Callable[[str, Any], Awaitable[Any]]


class PrefixCache(Protocol):
    """What an engine keeps of earlier sequences. A fault here costs only a recomputation."""

    async def blocks(self) -> Mapping[int, Tier] | None:
        """Each whole block that it holds, by its key in `PrefixKeys`. None if it cannot tell."""

    def connect(self, ask: AskPeer) -> None:
        """From now on it heeds a request's `kv_source`."""

    async def answer(self, question: Any) -> Any:
        """What is asked and answered is the engine's own affair.

        The asker may be of another engine or release, so an unknown question gets None.
        """

    async def warm(self, peers: Sequence[str]) -> None:
        """Copy the most used prefixes of these replicas. If cancelled, it keeps what it has."""
