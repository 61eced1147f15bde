"""Divides a step into the calls of llama.cpp that cost least.

llama.cpp has two attention kernels on a CPU. One takes a token at a time, over the cells of that
token's sequence. The other is nearly three times as fast, but takes only batches of `TILE` tokens
or more, and runs each of them over the cells of all their sequences. So a prompt may gain from
filler that makes up a tile, and lose much by sharing one with long streams.

Costs count in tokens' passes through the weights.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from worker.llamacpp.core.scheduler import CALL_COST, TILE, Chunk

_TILED_SHARE = 0.36
_PROMPT_TOKENS = 16  # A chunk this long is worth a call of its own.


@dataclass(frozen=True, slots=True)
class Batch:
    chunks: list[Chunk]
    filler: int = 0  # Tokens to compute after the last chunk, and then take back.


def _together(chunk: Chunk) -> int:
    return 0


def _prompts_apart(chunk: Chunk) -> int:
    return len(chunk.tokens) >= _PROMPT_TOKENS


def _each_prompt_apart(chunk: Chunk) -> int:
    size = len(chunk.tokens)
    return 2 + chunk.slot if size >= _PROMPT_TOKENS else size > 1


def divide(chunks: list[Chunk], deep: float, distinct: float) -> list[Batch]:
    """`deep` is the length at which a token's attention costs as much as its weights.

    `distinct` is the part of the sequences' tokens that have a cell of their own.
    """
    if all(len(chunk.tokens) == 1 for chunk in chunks) or any(c.tokens[0] < 0 for c in chunks):
        return [Batch(chunks)]

    def cost(batch: Batch) -> float:
        sizes = [len(chunk.tokens) for chunk in batch.chunks]
        depths = [chunk.end for chunk in batch.chunks]
        sizes[-1] += batch.filler
        total = sum(sizes)
        # Chunks of one size are not mixed, whichever kernel takes them.
        even = len(set(sizes)) == 1
        if even or total < TILE:
            cells: float = sum(size * depth for size, depth in zip(sizes, depths, strict=True))
        else:
            cells = total * max(*depths, distinct * sum(depths))
        tiled = (sizes[0] if even else total) >= TILE
        return CALL_COST + total + cells * (_TILED_SHARE if tiled else 1) / deep

    def grouped(key: Callable[[Chunk], int]) -> list[Batch]:
        groups = defaultdict(list)
        for chunk in chunks:
            groups[key(chunk)].append(chunk)
        return [min(_fillings(groups[each]), key=cost) for each in sorted(groups)]

    choices = map(grouped, (_together, _prompts_apart, _each_prompt_apart))
    return min(choices, key=lambda batches: sum(map(cost, batches)))


def _fillings(chunks: list[Chunk]) -> tuple[Batch, Batch]:
    """As it is, and as a tile. One token is enough to make chunks of one size uneven."""
    return Batch(chunks), Batch(chunks, max(1, TILE - sum(len(chunk.tokens) for chunk in chunks)))
