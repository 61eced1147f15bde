"""The entries that make up one sequence, and how far those at hand can take it."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from cluster.protocol.engine import GenerateRequest
from cluster.protocol.prefix import PrefixKeys
from worker.llamacpp.prefix_cache.entry import Entry, Reader


class Chain:
    """Its lengths count the model's tokens. Keys count the request's, in which media is short."""

    def __init__(
        self, request: GenerateRequest, tokens: list[int], growth: list[int], adapter: str = ""
    ) -> None:
        """`tokens` is the sequence's own list, which grows. `growth` is that of its `Layout`."""
        self.found: dict[int, dict[Entry, Reader]] = {}  # On disk or on a peer, by parent.
        self._keys = PrefixKeys(request)
        self._tokens = tokens
        self._adapter = adapter
        self._media = [(placed.start, placed.end) for placed in request.media]
        self._growth = [0, *growth]
        self._blocks: list[Entry] = []

    @property
    def parents(self) -> list[int]:
        return self._keys.keys

    def note(self, entries: Iterable[Entry], reader: Reader) -> None:
        """Where an entry can be read, unless a place is known already."""
        for entry in entries:
            self.found.setdefault(entry.parent, {}).setdefault(entry, reader)

    def reader(self, entry: Entry) -> Reader | None:
        return self.found.get(entry.parent, {}).get(entry)

    def blocks(self, length: int) -> list[Entry]:
        """The whole blocks among the first `length` tokens."""
        keys = self._current_keys()
        for n in range(len(self._blocks), len(keys.ends) - 1):
            start, end = map(self._in_tokens, keys.ends[n : n + 2])
            self._blocks.append(Entry(keys.keys[n], keys.keys[n + 1], start, end, self._adapter))
        return self._blocks[: bisect_right(self._blocks, length, key=attrgetter("end"))]

    def last_cells(self, length: int) -> Entry | None:
        """The block, or its part, that ends the first `length` tokens. None inside media."""
        keys = self._current_keys()
        ids = self._in_ids(length)
        if not ids or ids > len(keys):
            return None
        block = keys.block(ids)
        start = self._in_tokens(keys.ends[block])
        return Entry(keys.keys[block], keys.key(ids), start, length, self._adapter)

    def entries(self, length: int, *, with_state: bool) -> list[Entry]:
        """All that a slot with the first `length` tokens holds, in order."""
        entries = self.blocks(length)
        if last := self.last_cells(length):
            entries += [] if last in entries[-1:] else [last]
            entries += [last.state] if with_state else []
        return entries

    def match(
        self,
        children: Callable[[int], Collection[Entry]],
        *,
        resident: int,
        limit: int,
        stateful: bool,
    ) -> list[Entry]:
        """What to load to get the furthest within `limit`, given the cells of `resident` tokens.

        The slot keeps its cells up to the first entry's start.
        """
        blocks = self.blocks(limit)
        first = last = len(self.blocks(resident))
        while last < len(blocks) and blocks[last] in children(blocks[last].parent):
            last += 1
        for number in range(last, -1 if stateful else first - 1, -1):
            held = children(self.parents[number])
            ends = {entry.end for entry in held if entry.is_state == stateful}
            for end in sorted(ends, reverse=True):
                cells = self.last_cells(end) if end <= limit else None
                if cells is None or (stateful and cells.state not in held):
                    continue
                state = [cells.state] if stateful else []
                if end <= resident:
                    return state
                if cells in held:
                    return [*blocks[first:number], cells, *state]
        return []

    def _current_keys(self) -> PrefixKeys:
        self._keys.extend(self._tokens[len(self._keys) + self._growth[-1] :])
        return self._keys

    def _in_tokens(self, ids: int) -> int:
        return ids + self._growth[sum(start < ids for start, _ in self._media)]

    def _in_ids(self, length: int) -> int | None:
        for ids in (length - growth for growth in self._growth):
            inside = any(start < ids < end for start, end in self._media)
            if not inside and self._in_tokens(ids) == length:
                return ids
        return None
