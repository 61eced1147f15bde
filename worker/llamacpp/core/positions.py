"""Where a sequence has media, and which positions its tokens therefore have."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Span:
    """Tokens from `start` on that the model reads as embeddings, not as ids."""

    start: int
    # A row (t, y, x, z) for each token. The cache knows a token by t, which M-RoPE gives to a
    # whole image. A model without M-RoPE reads t alone.
    positions: NDArray[np.int32]
    following: int  # The position of the token after it.
    causal: bool  # If not, its tokens all see each other, so they are computed together.

    @property
    def end(self) -> int:
        return self.start + len(self.positions)


@dataclass(frozen=True, slots=True)
class Spans:
    ordered: tuple[Span, ...] = ()

    def at(self, index: int) -> Span | None:
        span = self._latest(index)
        return span if span and index < span.end else None

    def position(self, index: int) -> int:
        span = self._latest(index)
        if span is None:
            return index
        if index < span.end:
            return int(span.positions[index - span.start, 0])
        return span.following + index - span.end

    def boundary(self, length: int) -> int:
        """The first `length` tokens have positions below this."""
        return self.position(length - 1) + 1

    def can_cut(self, length: int) -> bool:
        span = self.at(length)
        if span is None or length == span.start:
            return True
        return span.causal and self.position(length) >= self.boundary(length)

    def fit(self, start: int, end: int) -> int:
        """Where a chunk from `start` ends instead, so as to be all text or all of one span."""
        if span := self.at(start):
            return min(end, span.end) if span.causal else span.end
        return min([end, *(span.start for span in self.ordered if span.start > start)])

    def _latest(self, index: int) -> Span | None:
        begun = bisect_right(self.ordered, index, key=attrgetter("start"))
        return self.ordered[begun - 1] if begun else None
