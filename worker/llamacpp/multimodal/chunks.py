"""Cuts media into chunks: the pieces that are encoded, and cached, one at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from cluster.protocol.media import SAMPLE_RATE, Frame, Media

_AUTO_SIDE = 1024  # Each doubling of it makes four times the work for the CPU.
_MOST_TILES = 4  # A side. The models were trained with no more.
_AROUND = "<fake_token_around_image>"
# mtmd aborts the process on a sound of one sample.
_LEAST_SOUND_BYTES = 4 * SAMPLE_RATE // 10


@dataclass(frozen=True, slots=True)
class AudioChunk:
    samples: bytes


@dataclass(frozen=True, slots=True)
class ImageChunk:
    """The part `box` of one frame or two, at `size`. Its pixels are made only when encoded."""

    frames: tuple[Frame, ...]
    size: tuple[int, int]
    box: tuple[float, float, float, float] | None = None
    moving: bool = False

    def pixels(self, frame: Frame) -> bytes:
        picture = Image.frombytes("RGB", (frame.width, frame.height), frame.rgb)
        return picture.resize(self.size, Image.Resampling.LANCZOS, self.box).tobytes()


MediaChunk = AudioChunk | ImageChunk


def split_media(media: Media, max_side: int | None, tile: int | None) -> Iterator[MediaChunk | str]:
    """The chunks, and any markup between them that mtmd does not add."""
    if media.kind == "audio":
        yield AudioChunk(media.samples.ljust(_LEAST_SOUND_BYTES, b"\0"))
        return
    frames, moving = media.frames, media.kind == "video"
    width, height = frames[0].width, frames[0].height
    # The client chose these sizes, within the router's limit. The projector has its own too.
    as_sent = moving or media.detail == "high"
    max_side = max_side or (max(width, height) if as_sent else _AUTO_SIDE)
    scale = min(1, max_side / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if tile is None:
        # Models that were trained on video merge each pair of frames.
        for first in range(0, len(frames), 2):
            yield ImageChunk(frames[first : first + 2], size, moving=moving)
        return
    # With the nearest number of tiles, a picture may lose a third of each side.
    count = math.ceil if media.detail == "high" else round
    columns, rows = (min(_MOST_TILES, max(1, count(side / tile))) for side in size)
    for frame in frames:
        yield from _tiles(frame, tile, *((1, 1) if moving else (columns, rows)))


def _tiles(frame: Frame, tile: int, columns: int, rows: int) -> Iterator[MediaChunk | str]:
    """Idefics3's layout. mtmd would enlarge even an icon to its full grid of tiles."""
    width, height = frame.width, frame.height
    gap = ""
    if columns * rows > 1:
        for row in range(rows):
            top, bottom = height * row / rows, height * (row + 1) / rows
            for column in range(columns):
                left, right = width * column / columns, width * (column + 1) / columns
                yield f"{gap}{_AROUND}<row_{row + 1}_col_{column + 1}>"
                yield ImageChunk((frame,), (tile, tile), (left, top, right, bottom))
                gap = ""
            gap = "\n"
        gap = "\n\n"
    yield f"{gap}{_AROUND}<global-img>"
    yield ImageChunk((frame,), (tile, tile))
    yield _AROUND
