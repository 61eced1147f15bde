"""The KV cache's state: which tokens each slot holds, and which cells slots share."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Protocol


class Memory(Protocol):
    """The cache itself. A slot is one of llama.cpp's sequence ids."""

    @property
    def divisible(self) -> bool:
        """Whether a slot's tokens can be split at all, which a recurrent state's cannot."""
        ...

    def can_rewind(self, slot: int, length: int) -> bool:
        """Whether a sequence can go on from the slot's first `length` tokens."""
        ...

    def cut(self, slot: int, length: int) -> None:
        """Keep only the slot's first `length` tokens."""

    def share(self, source: int, target: int, length: int) -> None:
        """Let an empty slot use the cells of another's first `length` tokens."""


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)  # A serial number for each token's cell.
    salt: str = ""  # Only a sequence with this salt may reuse them.


@dataclass(frozen=True, slots=True)
class Prefix:
    """The first `length` tokens of a slot."""

    slot: Slot
    length: int
    salt: str


def common_length(first: list[int], second: list[int]) -> int:
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


class Slots:
    """A slot is busy with a running sequence, or idle with what the last one left in it."""

    def __init__(self, memory: Memory, slots: int, cells: int) -> None:
        self._memory = memory
        self._capacity = cells
        self._all = [Slot(number) for number in range(slots)]
        self._idle = list(self._all)  # Least recently used first.
        self._serials = count()
        # How many slots hold each cell, and how many of those are busy.
        self._held: Counter[int] = Counter()
        self._pinned: Counter[int] = Counter()

    @property
    def can_share(self) -> bool:
        return self._memory.divisible

    @property
    def pinned(self) -> int:
        """The cells that running sequences hold."""
        return len(self._pinned)

    @property
    def room(self) -> int:
        """The cells that are free, or that eviction can free."""
        return self._capacity - self.pinned

    @property
    def usage(self) -> float:
        """The part of the cache that running sequences hold."""
        return self.pinned / self._capacity

    def longest_prefix(self, tokens: list[int], salt: str = "") -> Prefix:
        """The most of `tokens` that need not be computed again. Some slot must be idle."""
        best = Prefix(self._idle[0], 0, salt)
        for slot in self._all if self.can_share else self._idle:
            length = common_length(slot.tokens, tokens) if slot.salt == salt else 0
            if length > best.length and self._can_keep(slot, length):
                best = Prefix(slot, length, salt)
        return best

    def cost(self, prefix: Prefix) -> int:
        """How much room claiming the prefix takes."""
        return sum(cell not in self._pinned for cell in prefix.slot.cells[: prefix.length])

    def claim(self, prefix: Prefix) -> Slot:
        """Make busy a slot that holds the prefix and nothing more."""
        source, length = prefix.slot, prefix.length
        if source in self._idle and length == len(source.tokens):
            slot = source
        else:
            # The rest of the source may be a conversation that comes back, so it stays if it can.
            slot = next((idle for idle in self._idle if not idle.tokens), self._idle[0])
        self._idle.remove(slot)
        self._cut(slot, length if slot is source else 0)
        if slot is not source and length:
            self._memory.share(source.id, slot.id, length)
            slot.tokens, slot.cells = source.tokens[:length], source.cells[:length]
            self._held.update(slot.cells)
        slot.salt = prefix.salt
        self._pinned.update(slot.cells)
        return slot

    def extend(self, slot: Slot, tokens: list[int], keep: int) -> None:
        """Note tokens that were computed in a busy slot, and take back all but the first `keep`."""
        if keep < len(tokens):
            self._memory.cut(slot.id, len(slot.tokens) + keep)
        for token in tokens[:keep]:
            cell = next(self._serials)
            slot.tokens.append(token)
            slot.cells.append(cell)
            self._held[cell] = self._pinned[cell] = 1

    def release(self, slot: Slot) -> None:
        _drop(self._pinned, slot.cells)
        self._idle.append(slot)

    def evict(self, cells: int) -> None:
        """Shorten idle slots, the oldest first, until `cells` are free."""
        for slot in self._idle:
            while slot.tokens and (short := len(self._held) + cells - self._capacity) > 0:
                # Cutting a shared cell frees nothing: a quarter at a time soon gets past those.
                length = max(0, len(slot.tokens) - max(short, len(slot.tokens) // 4))
                self._cut(slot, length if self._can_keep(slot, length) else 0)

    def _can_keep(self, slot: Slot, length: int) -> bool:
        return length in (0, len(slot.tokens)) or self._memory.can_rewind(slot.id, length)

    def _cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            self._memory.cut(slot.id, length)
            _drop(self._held, slot.cells[length:])
            del slot.tokens[length:], slot.cells[length:]


def _drop(holders: Counter[int], cells: list[int]) -> None:
    for cell in cells:
        if left := holders.pop(cell) - 1:
            holders[cell] = left
