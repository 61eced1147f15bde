"""An image file as upright RGB. A refusal's message goes on from the name of the media."""

import io
import math

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from cluster.protocol.media import MAX_SENT_SIDE, Detail, Frame

MAX_SENT_PIXELS = MAX_SENT_SIDE**2
_LOW_DETAIL_SIDE = 512  # As in OpenAI's API.

# Pillow refuses twice this, which a phone's 200-megapixel JPEG must stay under.
Image.MAX_IMAGE_PIXELS = 105_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# By EXIF orientation. Pillow's `exif_transpose` also rewrites other tags, and fails on odd ones.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(file: bytes, limits: MediaConfig, detail: Detail = "auto") -> Frame:
    """Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        size = _sent_size(*image.size, detail)
        image.draft(None, size)  # A JPEG decodes small, so the limit is on what is decoded.
        check_pixels(*image.size, limits)
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image = _in_rgb(image)
    except UnidentifiedImageError:
        raise RequestError("is not a PNG, JPEG, WebP or GIF file.") from None
    except Image.DecompressionBombError:
        raise RequestError("has more pixels than can be decoded. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise RequestError(f"is damaged or incomplete: {str(error).rstrip('.')}.") from None
    image = image.resize(size)
    return frame_of(image if turn is None else image.transpose(turn))


def _sent_size(width: int, height: int, detail: Detail) -> tuple[int, int]:
    if detail != "low":
        return fitted(width, height, MAX_SENT_PIXELS)
    scale = min(1, _LOW_DETAIL_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def check_pixels(width: int, height: int, limits: MediaConfig) -> None:
    if width * height > limits.max_pixels:
        raise RequestError(
            f"is {width} x {height}, past the limit of {limits.max_pixels} pixels "
            "(media.max_pixels)."
        )


def fitted(width: float, height: float, max_pixels: int) -> tuple[int, int]:
    """The largest size of the same shape within `max_pixels`, but no larger than the one given."""
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    # A side stays one pixel long at least, and the other then gives way.
    across, down = (min(max(1, int(side * scale + 1e-6)), max_pixels) for side in (width, height))
    return across, down


def frame_of(image: Image.Image) -> Frame:
    return Frame(image.width, image.height, image.tobytes())


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and so make it white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Transparent pixels are mostly black underneath, which would hide dark text and lines.
    page, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(layer, mask=layer)
    return page
