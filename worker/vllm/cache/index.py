"""Which prefixes vLLM holds, and in which tier: its own hashes, joined to the fleet's keys."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.protocol.engine import GenerateRequest
from cluster.protocol.kv_cache import Tier
from cluster.protocol.prefix import PrefixKeys

_SPARE_LINKS = 1024


@dataclass(slots=True, eq=False)
class TrackedSequence:
    request: GenerateRequest  # Its prompt is the router's, with the placeholders of its media.
    media_tokens: int = 0
    ended: bool = False
    ids: list[int] = field(default_factory=list)  # Output that `keys` does not cover yet.
    hashes: list[int] = field(default_factory=list)  # Of each of vLLM's blocks.
    keys: PrefixKeys | None = None
    linked: int = 1  # How many of `keys` are dealt with. The first stands for no tokens.


class BlockIndex:
    def __init__(self) -> None:
        # vLLM has a block once for each group of layers, and twice if two computed it at once.
        self._held: dict[Tier, Counter[int]] = {tier: Counter() for tier in Tier}
        self._links: dict[int, int] = {}  # For each key, the hash of the block with its last token.
        self._links_in_use = 0

    def apply(self, events: Iterable[tuple[int | None, int, bool]]) -> None:
        for tier, block, stored in events:
            if tier is None:
                self._held[Tier.ENGINE].clear()
                continue
            held = self._held[Tier(tier)]
            if stored:
                held[block] = 1 if tier == Tier.DISK else held[block] + 1
            elif held[block] > 1:
                held[block] -= 1
            else:
                held.pop(block, None)

    def link(self, sequence: TrackedSequence, block_tokens: int) -> None:
        """Go on as far as both its keys and its hashes are known."""
        if not sequence.hashes:
            return
        keys = sequence.keys = sequence.keys or PrefixKeys(sequence.request)
        keys.extend(sequence.ids)
        sequence.ids.clear()
        media = sequence.request.media
        for number in range(sequence.linked, len(keys.ends)):
            end = keys.ends[number]
            if media and end > media[0].start:  # Between two items this asks for too much.
                end += sequence.media_tokens
            if (block := (end - 1) // block_tokens) >= len(sequence.hashes):
                break
            self._links[keys.keys[number]] = sequence.hashes[block]
            sequence.linked = number + 1

    def prune(self, running: Iterable[TrackedSequence]) -> None:
        """Drop the links of evicted blocks, once there are as many of them as of the others."""
        if len(self._links) > 2 * self._links_in_use + _SPARE_LINKS:
            kept = {block for sequence in running for block in sequence.hashes}
            kept.update(*self._held.values())
            self._links = {key: block for key, block in self._links.items() if block in kept}
            self._links_in_use = len(self._links)

    def unlink_all(self) -> None:
        self._links.clear()

    def blocks(self) -> dict[int, Tier]:
        found: dict[int, Tier] = {}
        for tier in reversed(Tier):
            if held := self._held[tier]:
                found |= {key: tier for key, block in self._links.items() if block in held}
        return found

    def count(self, tier: Tier) -> int:
        return self._held[tier].total()

    def length(self, request: GenerateRequest) -> int:
        """How many of its first tokens are held, in any tier."""
        keys, length = PrefixKeys(request), 0
        for key, end in zip(keys.keys[1:], keys.ends[1:], strict=True):
            block = self._links.get(key)
            if not any(block in held for held in self._held.values()):
                break
            length = end
        return length
