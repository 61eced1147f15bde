"""The prompts that a replica has served most, for another to start warm with."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.protocol.engine import GenerateRequest
from cluster.protocol.prefix import PrefixKeys

_KEPT = 64


@dataclass(slots=True)
class _Prefix:
    ids: "array[int]"
    cache_salt: str
    uses: int


class HotPrefixes:
    def __init__(self) -> None:
        self._prefixes: dict[int, _Prefix] = {}  # By their last key, the most recent last.

    def record(self, request: GenerateRequest, keys: PrefixKeys) -> None:
        """A prompt replaces those that it continues, and inherits their uses."""
        # Media would take much memory here, and an adapter would take the other replica's slot.
        if request.media or request.adapter or not request.keep_prefix:
            return
        last = keys.block(len(request.prompt) + 1)
        if last == 0:
            return
        continued = self._prefixes.keys() & keys.keys[: last + 1]
        uses = 1 + sum(self._prefixes.pop(key).uses for key in continued)
        ids = array("i", request.prompt[: keys.ends[last] + 1])
        self._prefixes[keys.keys[last]] = _Prefix(ids, request.cache_salt, uses)
        if len(self._prefixes) > _KEPT:
            # Of the older half alone, so that a new conversation has time for its second turn.
            older = list(self._prefixes)[: _KEPT // 2]
            coldest = min(older, key=lambda key: self._prefixes[key].uses)
            del self._prefixes[coldest]

    def hottest(self, tokens: int) -> Iterator[GenerateRequest]:
        """No more than `tokens` in all."""
        ranked = sorted(self._prefixes.values(), key=lambda each: each.uses)
        for prefix in reversed(ranked):  # Of equals, the most recent first.
            if len(prefix.ids) <= tokens:
                tokens -= len(prefix.ids)
                yield GenerateRequest("warm", tuple(prefix.ids), 1, cache_salt=prefix.cache_salt)
