"""Where a request's context travels, from the middleware to a route."""

from collections.abc import Mapping
from typing import Any

from router.context.request import RequestContext

CONTEXT = "tokenyard.context"


def context_of(scope: Mapping[str, Any]) -> RequestContext:
    """`scope` is ASGI's, or Starlette's request, which reads as one."""
    context: RequestContext = scope[CONTEXT]
    return context
