"""Identifies the caller before anything else is done for a request."""

import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import ForbiddenError, RequestError
from router.api.origins import check_origin
from router.service import Service
from router.telemetry.record import current_record
from router.tenants.caller import Caller

POOL_HEADER = "x-tokenyard-pool"
PRIORITY_HEADER = "x-tokenyard-priority"
REPLICA_HEADER = "x-tokenyard-replica"

_PROBES = {"/health", "/ready"}
OPEN_PATHS = {*_PROBES, "/console"}
_CONSOLE_SCRIPT = re.compile(r"/console/\w+\.js")
_OPERATORS_ONLY = {"/status", "/metrics"}


class Access:
    """Middleware, so that a new route is closed until it is listed as open."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (path := scope["path"]) not in _PROBES:
            headers = Headers(scope=scope)
            check_origin(self._service.config, headers)
            if not (path in OPEN_PATHS or _CONSOLE_SCRIPT.fullmatch(path)):
                scope["caller"] = self._identify(path, headers)
        await self._app(scope, receive, send)

    def _identify(self, path: str, headers: Headers) -> Caller:
        key = self._service.keys.find(_secret(headers))
        current_record().tenant = key.tenant
        if path in _OPERATORS_ONLY and not key.operator:
            raise ForbiddenError(f"{path} needs an operator's key.")
        request_id = headers.get("x-request-id")  # Serve gives one to a request that has none.
        return Caller(key, _priority(headers), headers.get(POOL_HEADER), request_id=request_id)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def _secret(headers: Headers) -> str | None:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")


def _priority(headers: Headers) -> int | None:
    try:
        return int(headers[PRIORITY_HEADER]) if PRIORITY_HEADER in headers else None
    except ValueError:
        raise RequestError(f"{PRIORITY_HEADER} must be a whole number.") from None
