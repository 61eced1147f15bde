"""Loads a prompt's media: the cheap refusals first, then each file in turn."""

import asyncio
import hashlib
from collections.abc import Iterable
from dataclasses import replace

from cachetools import LRUCache

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from cluster.protocol.media import Frame, Media, Placed
from router.inputs.processor import Prepared
from router.media.images import decode_image
from router.media.recordings import decode_audio, decode_video
from router.media.sources import DECODERS, content_of
from router.models.model import Model
from router.types.conversation import Attachment

# Of one request, decoded. It travels to a replica in one message, which can hold 256 MiB.
MAX_DECODED_BYTES = 192 * 1024 * 1024


def _size(media: Media) -> int:
    return len(media.samples) + sum(len(frame.rgb) for frame in media.frames)


# A conversation brings all its images with every turn. This holds the most that one can have.
_decoded: LRUCache[object, Media] = LRUCache(MAX_DECODED_BYTES, _size)


class UnreadableMediaError(Exception):
    """Optional attachments failed to load. The prompt must be written again without them."""

    def __init__(self, reasons: dict[Attachment, str]) -> None:
        self.reasons = reasons


async def with_media(model: Model, prompt: Prepared, limits: MediaConfig) -> Prepared:
    attachments = [spot.attachment for spot in prompt.spots]
    if not attachments:
        return prompt
    if len(attachments) > limits.max_items:
        raise RequestError(
            f"The conversation has {len(attachments)} pieces of media, past the limit of "
            f"{limits.max_items} (media.max_items).",
            prompt.param,
        )
    _check_images(model, sum(model.takes_as_images(item.kind) for item in attachments))

    placed: list[Placed] = []
    room = MAX_DECODED_BYTES
    unreadable: dict[Attachment, str] = {}
    # The latest first, as those matter most if there is no room for all.
    for position, spot in reversed(list(enumerate(prompt.spots, start=1))):
        try:
            media = await _load(spot.attachment, limits, room, prompt.history_salt)
        except RequestError as error:
            if spot.attachment.optional:
                unreadable[spot.attachment] = f"it {error}"
                continue
            kind = spot.attachment.kind
            number = sum(each.kind == kind for each in attachments[:position])
            raise RequestError(f"{kind.title()} {number} {error}", prompt.param) from None
        room -= _size(media)
        placed.insert(0, Placed(media, spot.start, spot.end))
    if unreadable:
        raise UnreadableMediaError(unreadable)
    loaded = (item.media for item in placed)
    _check_images(model, sum(len(m.frames) for m in loaded if model.takes_as_images(m.kind)))
    return replace(prompt, media=tuple(placed))


def _check_images(model: Model, count: int) -> None:
    if model.max_images and count > model.max_images:
        most = "one image" if model.max_images == 1 else f"{model.max_images} images"
        raise RequestError(
            f"{model.config.name} takes {most} (max_images), and the conversation has {count}, "
            "with earlier turns and the frames of videos.",
            "messages",
        )


async def _load(attachment: Attachment, limits: MediaConfig, room: int, salt: str | None) -> Media:
    """A file is found again only under the same `salt`, and with None it is not kept."""
    file = await content_of(attachment.url, limits)
    run = asyncio.get_running_loop().run_in_executor
    digest = (await run(DECODERS, hashlib.sha256, file)).digest()
    key = salt, digest, replace(attachment, url="", optional=False), limits
    if (media := _decoded.get(key)) is None:
        media = await run(DECODERS, _decode, attachment, file, limits, room)
        if salt is not None:
            _decoded[key] = media
    _taken(room, _size(media))
    return media


def _decode(attachment: Attachment, file: bytes, limits: MediaConfig, room: int) -> Media:
    frames: Iterable[Frame] = ()
    fps, samples = 0.0, b""
    match attachment.kind:
        case "image":
            frames = [decode_image(file, limits, attachment.detail)]
        case "video":
            fps = attachment.fps
            frames = decode_video(file, fps, attachment.max_pixels, limits)
        case "audio":
            samples = decode_audio(file, limits)

    # Of the content, so that a picture is the same in any file and from any URL.
    digest = hashlib.sha256(f"{attachment.kind} {attachment.detail} {fps:g}:".encode())
    digest.update(samples)
    kept, room = [], _taken(room, len(samples))
    for frame in frames:
        room = _taken(room, len(frame.rgb))
        digest.update(f"{frame.width}x{frame.height}:".encode())
        digest.update(frame.rgb)
        kept.append(frame)
    return Media(attachment.kind, digest.hexdigest(), tuple(kept), fps, samples, attachment.detail)


def _taken(room: int, size: int) -> int:
    if size > room:
        raise RequestError(
            f"takes the request's media past {MAX_DECODED_BYTES >> 20} MiB once decoded. "
            "Send fewer or smaller files."
        )
    return room - size
