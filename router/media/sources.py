"""The bytes that a URL stands for. A refusal's message goes on from the name of the media."""

import asyncio
import binascii
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError

FETCH_TIMEOUT_S = 30
MAX_REDIRECTS = 5

# Threads of their own, so that long videos keep no request of text from being tokenized.
DECODERS = ThreadPoolExecutor(4, thread_name_prefix="media")

_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_REDIRECTS = {301, 302, 303, 307, 308}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HEADERS = {"User-Agent": "tokenyard", "Accept-Encoding": "identity"}


def is_data_url(url: str) -> bool:
    return bool(_DATA_URL.match(url))


async def content_of(url: str, limits: MediaConfig) -> bytes:
    if is_data_url(url):
        file = await asyncio.get_running_loop().run_in_executor(DECODERS, unpack, url, limits)
    else:
        file = await download(url, limits)
    if not file:
        raise RequestError("is empty.")
    return file


def unpack(url: str, limits: MediaConfig) -> bytes:
    """A data URL's content. Its media type is not read, as clients often get it wrong."""
    header, _, content = url.partition(",")
    file = unquote_to_bytes(content)
    if header.strip().lower().endswith("base64"):
        letters = file.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
        try:
            file = binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
        except binascii.Error:
            raise RequestError("is not valid base64.") from None
    _check_size(len(file), limits)
    return file


async def download(url: str, limits: MediaConfig) -> bytes:
    place = _parsed(url.strip())
    if place.scheme not in ("http", "https"):
        raise RequestError(
            "has no data, http or https URL. The server reads no path: "
            "send a file as data:image/png;base64,... or the like."
        )
    _check_allowed(place, limits.allowed_hosts, "is at")
    try:
        async with asyncio.timeout(FETCH_TIMEOUT_S), aiohttp.ClientSession() as session:
            return await _follow(session, place, limits)
    except TimeoutError:
        raise RequestError(f"did not arrive from {place.host} in {FETCH_TIMEOUT_S} s.") from None
    # A host's name that cannot be encoded is a ValueError. No message is shown: it can hold a URL.
    except (aiohttp.ClientError, ValueError) as error:
        cause = type(error).__name__
        raise RequestError(f"could not be fetched from {place.host} ({cause}).") from None


async def _follow(session: aiohttp.ClientSession, place: URL, limits: MediaConfig) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        async with session.get(place, headers=_HEADERS, allow_redirects=False) as reply:
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                return await _content(reply, limits)
            place = place.join(_parsed(reply.headers["Location"]))
        if place.scheme not in ("http", "https"):
            raise RequestError("redirects to a URL that is not http or https.")
        _check_allowed(place, limits.allowed_hosts, "redirects to")
    raise RequestError(f"redirects more than {MAX_REDIRECTS} times.")


async def _content(reply: aiohttp.ClientResponse, limits: MediaConfig) -> bytes:
    if reply.status != 200:
        raise RequestError(f"could not be fetched: {reply.url.host} answered {reply.status}.")
    _check_size(reply.content_length or 0, limits)
    file = bytearray()
    async for chunk in reply.content.iter_any():
        file += chunk
        _check_size(len(file), limits)
    return bytes(file)


def _parsed(url: str) -> URL:
    try:
        return URL(url)
    except ValueError:
        raise RequestError("has a malformed URL.") from None


def is_allowed(place: URL, allowed_hosts: Sequence[str]) -> bool:
    """`place` is the very object that is then fetched, so no second parser can disagree."""
    host = place.host_subcomponent or ""  # In ASCII, and with an IPv6 address's brackets.
    names = (host, f"{host}:{place.port}")
    return any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in map(str.lower, allowed_hosts)
        for name in names
    )


def _check_allowed(place: URL, allowed_hosts: Sequence[str], relation: str) -> None:
    if not allowed_hosts:
        raise RequestError(
            "is at a remote URL, and this server fetches none. "
            "Send it as a data URL, or set media.allowed_hosts."
        )
    if not is_allowed(place, allowed_hosts):
        where = (place.host_port_subcomponent or "no host")[:200]
        raise RequestError(f"{relation} {where}, which is not in media.allowed_hosts.")


def _check_size(size: int, limits: MediaConfig) -> None:
    if size > limits.max_bytes:
        raise RequestError(
            f"is larger than the limit of {limits.max_bytes} bytes (media.max_bytes)."
        )
