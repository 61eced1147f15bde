"""Which prefixes requests have asked for most."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count

from worker.llamacpp.prefix_cache.entry import Entry

_MOST_KEYS = 65_536


class Popularity:
    def __init__(self) -> None:
        self._uses: OrderedDict[int, tuple[int, int]] = OrderedDict()  # How often, and when.
        self._clock = count()

    def note(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # So that no block ranks above the one before it.
            times, _ = self._uses.pop(key, (0, 0))
            self._uses[key] = times + 1, next(self._clock)
        while len(self._uses) > _MOST_KEYS:
            self._uses.popitem(last=False)

    def hottest(self, entries: Iterable[Entry]) -> list[Entry]:
        """The most used first, and among those the latest."""

        def rank(entry: Entry) -> tuple[tuple[int, int], int]:
            # The end of a prompt has no key of its own. A state is worth as much as its block.
            times, when = self._uses.get(entry.parent, (0, 0))
            return self._uses.get(entry.key, (times, when - 1)), -entry.start

        return sorted(entries, key=rank, reverse=True)
