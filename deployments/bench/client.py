"""One timed stream from an OpenAI-compatible server."""

import json
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from cluster.errors import ConfigError, UnavailableError

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
_SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True, slots=True)
class Server:
    url: str  # Ends in /v1.
    model: str


@dataclass(frozen=True, slots=True)
class Stream:
    """A complete answer. Times are in seconds since the request was sent."""

    tokens: int
    arrivals: tuple[float, ...]  # Of each chunk that has text or the finish reason.


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str


async def find_server(session: aiohttp.ClientSession, url: str, model: str | None) -> Server:
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"{url} is not a URL. Start it with http:// or https://.")
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    if model is not None:
        return Server(base, model)
    try:
        async with session.get(f"{base}/models", allow_redirects=False) as response:
            if response.status != 200:
                raise UnavailableError(
                    f"{base}/models answered {await _refusal(response)}. "
                    "Check the URL and --api-key, or name a --model."
                )
            return Server(base, json.loads(await response.read())["data"][0]["id"])
    except _NETWORK_ERRORS as error:
        raise UnavailableError(f"{base} is unreachable: {_describe(error)}") from error
    except _SHAPE_ERRORS as error:
        raise UnavailableError(f"{base}/models lists no model. Name one with --model.") from error


async def stream(
    session: aiohttp.ClientSession, server: Server, body: dict[str, Any]
) -> Stream | Failure:
    url, body = f"{server.url}/chat/completions", {"model": server.model, **body}
    sent = perf_counter()
    try:
        async with session.post(url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                return Failure(await _refusal(response))
            return await _read(response, sent, body["max_tokens"])
    except _NETWORK_ERRORS as error:
        return Failure(_describe(error))
    except _SHAPE_ERRORS:
        return Failure("the stream is not in OpenAI's format")


async def _read(response: aiohttp.ClientResponse, sent: float, wanted: int) -> Stream | Failure:
    arrivals = []
    finished, tokens = False, None
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        chunk = json.loads(data)
        if error := chunk.get("error"):
            return Failure(f"an error in the stream: {_brief(json.dumps(error))}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if choice.get("finish_reason") or any(map(delta.get, _TEXT_FIELDS)):
                arrivals.append(perf_counter() - sent)
                finished = finished or bool(choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            tokens = usage["completion_tokens"]
    if not finished:
        return Failure("the stream ended without a finish reason")
    if tokens is None:
        return Failure("the stream reported no usage")
    if tokens != wanted:
        return Failure(f"{tokens} tokens in place of {wanted}: is ignore_eos supported?")
    return Stream(tokens, tuple(arrivals))


async def _refusal(response: aiohttp.ClientResponse) -> str:
    text = (await response.content.read(1024)).decode(errors="replace")
    return f"HTTP {response.status} {_brief(text)}".strip()


def _describe(error: Exception) -> str:
    return _brief(str(error)) or type(error).__name__


def _brief(text: str) -> str:
    """A server's words as one short line, with nothing in it for a terminal to act on."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:200]
