"""One of the APIs that a router speaks, and how a request to it is refused."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from cluster import errors
from router.store.backend import QuotaError


@dataclass(frozen=True, slots=True)
class Protocol:
    name: str
    api: APIRouter
    describe: Callable[[Exception], tuple[int, Mapping[str, Any]]]  # An error's status and body.
    error_shape: Any  # The type of that body, for /openapi.json.

    def owns(self, path: str) -> bool:
        """Whether the path is one of its routes, or lies below one."""
        routes = (route for route in self.api.routes if isinstance(route, Route))
        stems = (route.path.partition("/{")[0] for route in routes)
        return any(path == stem or path.startswith(f"{stem}/") for stem in stems)


def refusal(protocols: Sequence[Protocol], path: str, error: Exception) -> JSONResponse:
    """An error in the shape of the protocol that owns the path, or else of the first."""
    protocol = next((protocol for protocol in protocols if protocol.owns(path)), protocols[0])
    status, body = protocol.describe(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, QuotaError):
        headers["x-should-retry"] = "false"  # OpenAI's clients would retry any 429.
    elif isinstance(error, errors.OverloadedError):
        headers["retry-after"] = str(math.ceil(error.retry_after_s))
    return JSONResponse(body, status, headers)
