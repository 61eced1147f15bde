"""The unit that tiers store and replicas exchange."""

import re
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, Self

from cluster.protocol.kv_cache import Source

Data = bytes | bytearray

_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{32})-([0-9a-f]*)")


class Entry(NamedTuple):
    """The cells of a block or of its first part. With no cells, it is the state at `end`."""

    parent: int  # The key of all before its block.
    key: int  # The key of all before `end`.
    start: int
    end: int
    adapter: str  # A digest of its file, which the keys know only by name.

    @property
    def is_state(self) -> bool:
        return self.start == self.end

    @property
    def state(self) -> Self:
        """The state that follows these cells."""
        return self._replace(start=self.end)

    @property
    def name(self) -> str:
        """Among those of the same parent."""
        return f"{self.start}-{self.end}-{self.key:032x}-{self.adapter}"

    @classmethod
    def named(cls, parent: int, name: str) -> Self | None:
        if match := _NAME.fullmatch(name):
            start, end, key, adapter = match.groups()
            return cls(parent, int(key, 16), int(start), int(end), adapter)
        return None


class Reader(Protocol):
    """A place whose entries take time to come."""

    source: Source
    failed: bool  # If so, none of its entries is asked for again.

    def read(self, entries: Sequence[Entry]) -> Future[list[Data | None]]:
        """For any thread. It never fails: an entry that cannot be had is None."""
        ...
