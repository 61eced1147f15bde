"""Identifies the caller before anything else is done for a request."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.schema import Config
from cluster.errors import ForbiddenError, RequestError
from router.api.origins import check_origin
from router.api.scope import context_of
from router.context.request import RequestContext
from router.tenants.caller import Caller
from router.tenants.keyring import Keyring

POOL_HEADER = "x-tokenyard-pool"
PRIORITY_HEADER = "x-tokenyard-priority"
REPLICA_HEADER = "x-tokenyard-replica"

_PROBES = {"/health", "/ready"}
OPEN_PATHS = {*_PROBES, "/console"}
_CONSOLE_SCRIPT = re.compile(r"/console/\w+\.js")
_OPERATORS_ONLY = {"status", "metrics", "requests"}  # By a path's first segment.


class Access:
    """Middleware, so that a new route is closed until it is listed as open."""

    def __init__(self, app: ASGIApp, keys: Keyring, config: Callable[[], Config]) -> None:
        self._app = app
        self._keys = keys
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (path := scope["path"]) not in _PROBES:
            headers = Headers(scope=scope)
            check_origin(self._config(), headers)
            if not (path in OPEN_PATHS or _CONSOLE_SCRIPT.fullmatch(path)):
                context = context_of(scope)
                context.authenticated = self._identify(context, path, headers)
        await self._app(scope, receive, send)

    def _identify(self, context: RequestContext, path: str, headers: Headers) -> Caller:
        key = self._keys.find(_secret(headers))
        context.tenant, context.key_name = key.tenant, key.name
        if (first := path[1:].partition("/")[0]) in _OPERATORS_ONLY and not key.operator:
            raise ForbiddenError(f"/{first} needs an operator's key.")
        request_id = headers.get("x-request-id")  # Serve gives one to a request that has none.
        pool, limits = headers.get(POOL_HEADER), self._keys.limits_of(key.tenant)
        return Caller(key, _priority(headers), pool, request_id=request_id, limits=limits)


def _secret(headers: Headers) -> str | None:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")


def _priority(headers: Headers) -> int | None:
    try:
        return int(headers[PRIORITY_HEADER]) if PRIORITY_HEADER in headers else None
    except ValueError:
        raise RequestError(f"{PRIORITY_HEADER} must be a whole number.") from None
