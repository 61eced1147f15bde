"""Errors in OpenAI's shape."""

import logging
import math
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from cluster import errors

logger = logging.getLogger(__name__)

# Status, type and code. The first class that matches counts.
_SHAPES: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (errors.ContextLengthError, 400, "invalid_request_error", "context_length_exceeded"),
    (errors.UnknownModelError, 404, "invalid_request_error", "model_not_found"),
    (errors.BodyTooLargeError, 413, "invalid_request_error", "body_too_large"),
    (errors.RequestError, 400, "invalid_request_error", None),
    (errors.UnknownKeyError, 401, "authentication_error", "invalid_api_key"),
    (errors.ForbiddenError, 403, "permission_error", "forbidden"),
    (errors.RateLimitError, 429, "rate_limit_error", "rate_limit_exceeded"),
    (errors.OverloadedError, 429, "rate_limit_error", "queue_full"),
    (errors.UnavailableError, 503, "server_error", "model_unavailable"),
    (errors.TokenyardError, 500, "server_error", "engine_error"),
)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    for kind, status, name, code in _SHAPES:
        if isinstance(error, kind):
            return status, _body(str(error), name, code, getattr(error, "param", None))
    if isinstance(error, HTTPException):
        return error.status_code, _body(f"{error.detail}.", "invalid_request_error")
    logger.error("A request failed unexpectedly", exc_info=error)
    return 500, _body("The server failed. Its log has the cause.", "server_error")


def refusal(error: Exception) -> JSONResponse:
    status, body = describe(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, errors.OverloadedError):
        headers["retry-after"] = str(math.ceil(error.retry_after_s))
    return JSONResponse(body, status, headers)


def _body(
    message: str, kind: str, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
