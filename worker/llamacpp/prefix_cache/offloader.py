"""Moves entries between the slots and the tiers, one at a time, on the loop's thread."""

from collections.abc import Collection
from dataclasses import dataclass, field

from cluster.protocol.prefix import BLOCK_TOKENS
from worker.llamacpp.core.kv_cache import Memory, Slot, Slots
from worker.llamacpp.core.positions import Spans
from worker.llamacpp.prefix_cache.chain import Chain
from worker.llamacpp.prefix_cache.checkpoints import LEAST_TOKENS
from worker.llamacpp.prefix_cache.counters import Counters
from worker.llamacpp.prefix_cache.disk_tier import DiskTier
from worker.llamacpp.prefix_cache.entry import Data, Entry
from worker.llamacpp.prefix_cache.memory_tier import MemoryTier
from worker.llamacpp.prefix_cache.restore import Restore

# A peer answers between its steps, so one read should bring more than a step computes.
_BATCH_ENTRIES = 8
_BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Tiers:
    memory: MemoryTier
    disk: DiskTier | None = None
    counters: Counters = field(default_factory=Counters)


class Offloader:
    def __init__(self, memory: Memory, slots: Slots, tiers: Tiers) -> None:
        self.tiers = tiers
        self.stores = bool(tiers.memory.capacity or tiers.disk)
        blocks = _BATCH_BYTES // max(1, BLOCK_TOKENS * memory.token_bytes)
        self.batch_entries = max(1, min(_BATCH_ENTRIES, blocks))
        self._memory = memory
        self._slots = slots

    def match(self, chain: Chain, resident: int, limit: int) -> list[Entry]:
        def children(parent: int) -> Collection[Entry]:
            found = chain.found.get(parent, {})
            remote = (entry for entry, reader in found.items() if not reader.failed)
            return self.tiers.memory.children(parent).union(remote)

        entries = chain.match(
            children, resident=resident, limit=limit, stateful=self._memory.stateful
        )
        for entry in reversed(entries):  # Or saving, to make room for them, might drop them.
            self.tiers.memory.get(entry)
        return entries

    def begin(self, chain: Chain, entries: list[Entry]) -> Restore:
        return Restore(entries, chain, self.tiers.memory, self.batch_entries)

    def load(self, restore: Restore, slot: Slot, tokens: list[int], spans: Spans) -> bool | None:
        """Whether the next entry is now in the slot. None if it is yet to come."""
        if (taken := restore.take()) is None:
            return None
        entry, source, data = taken
        chain = slot.chain
        assert chain
        if data is not None:
            if self._slots.load(slot, tokens[entry.start : entry.end], spans, data):
                self.tiers.counters.loaded_tokens[source] += entry.end - entry.start
                return True
            self.tiers.counters.fault("load", f"llama.cpp refused an entry from {source}")
        chain.found.get(entry.parent, {}).pop(entry, None)
        self.tiers.memory.discard(entry)
        return False

    def checkpoint(self, slot: Slot) -> None:
        """Keep the state of a running sequence, which its next step overwrites."""
        if slot.chain and (cells := slot.chain.last_cells(len(slot.tokens))):
            self._store(slot, cells.state)
            self._store(slot, cells)

    def note_idle(self, slot: Slot) -> None:
        if self.stores and len(slot.tokens) >= LEAST_TOKENS:
            slot.unsaved = self._entries(slot, idle=True)

    def save(self, slot: Slot) -> None:
        """Save one more entry. The last go first, and so a tier drops a prefix from its end."""
        entry = slot.unsaved.pop()
        # Eviction may have come first.
        if entry.end <= len(slot.tokens) and (slot.resumable or not entry.is_state):
            self._store(slot, entry)

    def resident(self) -> dict[Entry, Slot]:
        return {
            entry: slot
            for slot in self._slots.all
            for entry in self._entries(slot, idle=self._slots.is_idle(slot))
        }

    def copy(self, slot: Slot, entry: Entry) -> Data:
        if entry.is_state:
            return self._memory.save_state(slot.id)
        return self._memory.save_cells(slot.id, entry.start, entry.end)

    def _entries(self, slot: Slot, *, idle: bool) -> list[Entry]:
        if slot.chain is None:
            return []
        if not idle:  # Its end moves with every step.
            return slot.chain.blocks(len(slot.tokens))
        with_state = self._memory.stateful and slot.resumable
        return slot.chain.entries(len(slot.tokens), with_state=with_state)

    def _store(self, slot: Slot, entry: Entry) -> None:
        assert slot.chain
        disk, data = self.tiers.disk, self.tiers.memory.get(entry)
        if disk and (reader := slot.chain.reader(entry)) and reader.source == "disk":
            disk.touch(entry)
            return
        if data is None:
            self.tiers.memory.put(entry, data := self.copy(slot, entry))
        if disk:
            disk.write(entry, data)
