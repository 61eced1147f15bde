"""From a request with media to what the model reads: first its layout, then its embeddings."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from cluster.errors import RequestError
from cluster.protocol.engine import Capability, Finish, GenerateRequest, TokenBatch
from cluster.protocol.media import MAX_SENT_SIDE, Frame, Media
from worker.llamacpp.core.loop import BackgroundJob
from worker.llamacpp.core.positions import Span, Spans
from worker.llamacpp.multimodal.buffer import ComputeBuffer
from worker.llamacpp.multimodal.cache import CACHE_BYTES, EmbeddingCache
from worker.llamacpp.multimodal.chunks import MediaChunk, split_media
from worker.llamacpp.multimodal.layout import Layout
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.projector import Pause, Projector


class MultimodalEncoder:
    def __init__(self, projector: Projector, max_side: int | None, span_tokens: int) -> None:
        self._projector = projector
        self._max_side = max_side
        self._span_tokens = span_tokens
        self._cache = EmbeddingCache()
        self._buffer = ComputeBuffer(projector)

    def lay_out(self, request: GenerateRequest) -> Layout:
        """For any thread. It encodes nothing, so a prompt that is too long is refused at once."""
        layout, done = Layout(), 0
        for placed in request.media:
            media = placed.media
            layout.tokens += request.prompt[done : placed.start]
            for number, chunk in enumerate(
                split_media(media, self._max_side, self._projector.tile)
            ):
                # Without the salt, a quick answer would tell that another tenant sent the same.
                self._add(layout, chunk, f"{media.digest} {number} {request.cache_salt}")
            done = placed.end
            layout.growth.append(len(layout.tokens) - done)
        layout.tokens += request.prompt[done:]
        if layout.tokens[-1] < 0:
            raise RequestError("The prompt ends with media: put some text after it.", "messages")
        return layout

    def encode(self, layout: Layout, pause: Pause, start: int = 0) -> BackgroundJob:
        """Fill in the embeddings of the tokens from `start` on, a chunk at each turn."""
        for key in [key for key, (_, end) in layout.missing.items() if end > start]:
            chunk, _ = layout.missing.pop(key)
            # Another request may have come to it first.
            if (encoded := self._cache.get(key)) is None:
                with self._buffer.holding(chunk):
                    spans = self._projector.encode(chunk, pause)
                encoded = {_id(key, number): rows for number, rows in enumerate(spans)}
                self._cache.put(key, encoded)
            layout.embeddings |= encoded
            yield None
        yield TokenBatch((), finish=Finish.STOP)

    def _add(self, layout: Layout, chunk: MediaChunk | str, key: str) -> None:
        start = len(layout.tokens)
        spans: list[Span] = []
        for part in self._projector.lay_out(chunk, start, layout.spans.position(start)):
            if isinstance(part, Span):
                layout.tokens += [_id(key, len(spans))] * len(part.positions)
                spans.append(part)
            else:
                layout.tokens += part
        if isinstance(chunk, str):
            return
        if any(not span.causal and len(span.positions) > self._span_tokens for span in spans):
            raise RequestError(
                "An image of this shape is too long for this model: crop it nearer to a square.",
                "messages",
            )
        layout.spans = Spans((*layout.spans.ordered, *spans))
        if encoded := self._cache.get(key):
            layout.embeddings |= encoded
        else:
            layout.missing[key] = chunk, spans[-1].end if spans else start


def _id(key: str, span: int) -> int:
    return -1 - int.from_bytes(hashlib.sha256(ascii((key, span)).encode()).digest())


def measure_projector(model: Path, mmproj: Path, max_side: int | None) -> tuple[int, int]:
    """The bytes that it needs, and the most tokens of an image that must share one batch."""
    with (
        closing(LlamaModel(model, dry=True)) as dry,
        closing(Projector(mmproj, dry, 1)) as projector,
    ):
        spans = list(_largest(projector, max_side or MAX_SENT_SIDE))
        lengths = [len(span.positions) for span in spans if not span.causal]
        # Another shape of image can round to more tokens than the square does.
        return projector.size + CACHE_BYTES, 2 * max(lengths, default=0)


def _largest(projector: Projector, side: int) -> Iterator[Span]:
    if Capability.IMAGE in projector.capabilities:
        for chunk in split_media(
            Media("image", "", (Frame(side, side, b""),)), side, projector.tile
        ):
            yield from (part for part in projector.lay_out(chunk, 0, 0) if isinstance(part, Span))
