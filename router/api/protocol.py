"""One of the APIs that a router speaks, and how a request to it is refused."""

import logging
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
from router.telemetry.record import current_record

logger = logging.getLogger(__name__)

# The first class that matches counts.
_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (errors.UnknownModelError, 404),
    (errors.BodyTooLargeError, 413),
    (errors.RequestError, 400),
    (errors.UnknownKeyError, 401),
    (errors.ForbiddenError, 403),
    (errors.OverloadedError, 429),
    (errors.UnavailableError, 503),
    (errors.TokenyardError, 500),
)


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


def explain(error: Exception) -> tuple[int, str]:
    """The usual status of an error, and what its client may be told.

    Every API words its errors from this, in mid-stream too, so here they are recorded.
    """
    current_record().fail(error)
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, f"{error.detail.rstrip('.')}."
    logger.error("A request failed unexpectedly", exc_info=error)
    return 500, "The server failed. Its log has the cause."


def refusal(protocols: Sequence[Protocol], path: str, error: Exception) -> JSONResponse:
    """An error in the words of the protocol that owns the path, or else of the first."""
    protocol = next((protocol for protocol in protocols if protocol.owns(path)), protocols[0])
    status, body = protocol.describe(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, QuotaError):
        headers["x-should-retry"] = "false"  # OpenAI's clients would retry any 429.
    elif isinstance(error, errors.OverloadedError):
        headers["retry-after"] = str(math.ceil(error.retry_after_s))
    return JSONResponse(body, status, headers)
