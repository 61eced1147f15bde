"""Stops a running request, of any API, by its `x-request-id`."""

from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from typing_extensions import TypedDict

from router.api.access import caller_of
from router.api.openapi import documented
from router.service import Service


class StoppedRequest(TypedDict):
    id: str
    object: Literal["request"]
    stopped: Literal[True]


class RequestIds:
    """Middleware inside `Access`. Serve has by now given an id to a request that had none."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "caller" in scope:
            request_id = Headers(scope=scope).get("x-request-id")
            scope["caller"] = replace(scope["caller"], request_id=request_id)
        await self._app(scope, receive, send)


def add_stop_route(api: APIRouter, service: Service) -> None:
    @api.post("/requests/{request_id:path}/stop", response_model=None)
    @documented(reply=StoppedRequest)
    async def stop_request(request: Request, request_id: str) -> StoppedRequest:
        """End the answers of a request that this tenant is running on any router."""
        if not (request_id and await service.stop(caller_of(request), request_id)):
            raise HTTPException(404, f"No request with the id {request_id[:200]!r} is running")
        return {"id": request_id, "object": "request", "stopped": True}
