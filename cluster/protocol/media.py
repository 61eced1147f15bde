"""Media as it reaches a replica: loaded, checked and decoded by the router."""

from dataclasses import dataclass, field
from typing import Literal

SAMPLE_RATE = 16_000

Kind = Literal["image", "audio", "video"]
Modality = Literal["image", "audio"]
Detail = Literal["auto", "low", "high"]

# The router scales a larger picture down to a square of this side's area. It is as much as most
# models look at, and a camera's full frame would cost more to send to a replica than to decode.
MAX_SENT_SIDE = 2048


def modality_of(kind: Kind) -> Modality:
    """The capability that a kind of media needs."""
    return "audio" if kind == "audio" else "image"


@dataclass(frozen=True, slots=True)
class Frame:
    width: int
    height: int
    rgb: bytes = field(repr=False)  # Three bytes a pixel, upright, row by row.


@dataclass(frozen=True, slots=True)
class Media:
    kind: Kind
    digest: str  # SHA-256, in hex. Media with the same digest has the same content and detail.
    frames: tuple[Frame, ...] = ()  # An image has one. Those of a video are all of one size.
    fps: float = 0.0  # At which a video's frames were sampled.
    samples: bytes = field(default=b"", repr=False)  # Mono, at `SAMPLE_RATE`, as "<f4".
    detail: Detail = "auto"  # Of an image. A low one has been scaled down already.

    @property
    def modality(self) -> Modality:
        return modality_of(self.kind)


@dataclass(frozen=True, slots=True)
class Placed:
    """Media that takes the place of `prompt[start:end]`, the model's placeholder for one item."""

    media: Media
    start: int
    end: int
