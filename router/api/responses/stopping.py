"""Stops a running request, of any API, by its `x-request-id`."""

from typing import Literal

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from router.api.openapi import documented
from router.api.scope import context_of
from router.pipelines.abort import InflightRequests


class StoppedRequest(TypedDict):
    id: str
    object: Literal["request"]
    stopped: Literal[True]


def add_stop_route(api: APIRouter, inflight: InflightRequests) -> None:
    @api.post("/requests/{request_id:path}/stop", response_model=None)
    @documented(reply=StoppedRequest)
    async def stop_request(request: Request, request_id: str) -> StoppedRequest:
        """End the answers of a request that this tenant is running on any router."""
        tenant = context_of(request).caller.key.tenant
        if not (request_id and await inflight.stop((tenant, request_id))):
            raise HTTPException(404, f"No request with the id {request_id[:200]!r} is running")
        return {"id": request_id, "object": "request", "stopped": True}
