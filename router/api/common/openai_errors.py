"""Errors in OpenAI's shape."""

from typing import Any

from typing_extensions import TypedDict

from cluster import errors
from router.api.protocol import explain

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

# The first class that matches counts.
_CODES: tuple[tuple[type[Exception], str | None], ...] = (
    (errors.ContextLengthError, "context_length_exceeded"),
    (errors.UnknownModelError, "model_not_found"),
    (errors.BodyTooLargeError, "body_too_large"),
    (errors.RequestError, None),
    (errors.UnknownKeyError, "invalid_api_key"),
    (errors.ForbiddenError, "forbidden"),
    (errors.RateLimitError, "rate_limit_exceeded"),
    (errors.OverloadedError, "queue_full"),
    (errors.UnavailableError, "model_unavailable"),
    (errors.TokenyardError, "engine_error"),
)


class OpenAIFault(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIFault


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message = explain(error)
    fault = OpenAIFault(
        message=message,
        type=_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        param=getattr(error, "param", None),
        code=next((code for kind, code in _CODES if isinstance(error, kind)), None),
    )
    return status, {"error": fault}
