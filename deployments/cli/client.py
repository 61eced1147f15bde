"""A small HTTP client for the commands that talk to a running server."""

import json
from collections.abc import Iterator
from http.client import HTTPException
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import typer

from cluster.errors import RequestError, UnavailableError

ApiKey = Annotated[
    str | None, typer.Option(envvar="TOKENYARD_API_KEY", help="If the server has API keys.")
]

_TIMEOUT_S = 600


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    def json(self, route: str, body: object = None) -> Any:
        return self._decode(self._fetch(route, body))

    def events(self, route: str, body: object) -> Iterator[Any]:
        for line in self._fetch(route, body).splitlines():
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield self._decode(data)

    def _fetch(self, route: str, body: object) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(self._url + route, data, self._headers)
            with urlopen(request, timeout=_TIMEOUT_S) as reply:
                return bytes(reply.read())
        except HTTPError as error:
            text = error.read().decode(errors="replace")
            raise RequestError(f"{route} answered {error.code}: {_message(text)}") from None
        except (OSError, ValueError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise UnavailableError(f"Cannot reach {self._url} ({cause}): is it serving?") from None

    def _decode(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError:
            raise RequestError(
                f"{self._url} did not answer in JSON: is it the right URL?"
            ) from None


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(text.split())[:200]
