"""A document's content. A refusal's message goes on from the name of the document."""

import asyncio
import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachetools import LRUCache

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from router.media.sources import content_of
from router.types.conversation import Attachment, Document, Piece

TIMEOUT_S = 30
CACHE_BYTES = 64 * 1024 * 1024

_PROCESS = Path(__file__).with_name("pdf_process.py")
_READERS = ThreadPoolExecutor(2, "documents")


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece if isinstance(piece, str) else piece.url) for piece in pieces)


# An agent sends the same PDF with every turn.
_read: LRUCache[object, list[Piece]] = LRUCache(CACHE_BYTES, size_of)


async def read_document(
    document: Document, limits: MediaConfig, pictures: int, cache_salt: str
) -> list[Piece]:
    """The first `pictures` pages of a PDF come as images too."""
    file = await content_of(document.url, limits)
    if b"%PDF-" not in file[:1024]:
        return [_text(file)]
    digest = await asyncio.to_thread(hashlib.sha256, file)
    key = cache_salt, digest.digest(), limits.max_pages, pictures
    if (pieces := _read.get(key)) is None:
        run = asyncio.get_running_loop().run_in_executor
        pieces = await run(_READERS, _pdf, file, limits.max_pages, pictures)
        if size_of(pieces) <= CACHE_BYTES:
            _read[key] = pieces
    return pieces


def _text(file: bytes) -> str:
    try:
        return file.decode(json.detect_encoding(file))
    except UnicodeDecodeError:
        raise RequestError("is neither a PDF nor text in UTF-8 or UTF-16.") from None


def _pdf(file: bytes, max_pages: int, pictures: int) -> list[Piece]:
    command = [sys.executable, "-P", str(_PROCESS), str(max_pages), str(pictures)]
    try:
        run = subprocess.run(
            command, input=file, capture_output=True, timeout=TIMEOUT_S, check=True
        )
    except subprocess.TimeoutExpired:
        raise RequestError(f"could not be read in {TIMEOUT_S} s.") from None
    except subprocess.CalledProcessError:
        raise RequestError("is a damaged PDF, or takes too much memory to read.") from None
    found = json.loads(run.stdout)
    if "error" in found:
        raise RequestError(found["error"])
    texts, images = found["texts"], found["images"]
    if not (images or any(texts)):
        raise RequestError("has no text, as with a scan, and this model cannot see its pages.")
    pieces: list[Piece] = []
    for number, text in enumerate(texts, start=1):
        pieces.append(f"Page {number}\n")
        if number <= len(images):
            pieces.append(Attachment("image", images[number - 1], detail="high", optional=True))
        elif not text:
            text = "[This page has no text, and you cannot see it.]"
        elif images:
            text = f"[You get this page's text alone.]\n{text}"
        pieces.append(f"{text}\n")
    return pieces
