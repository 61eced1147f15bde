"""`/requests`: who is using the server now, and the way to stop them. `Access` guards it."""

from typing import Literal

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from cluster.control.open_requests import OpenRequest
from router.pipelines.open_requests import OpenRequests


class OpenRequestList(TypedDict):
    requests: list[OpenRequest]
    total: int
    complete: bool


class Stopped(TypedDict):
    id: str
    stopped: Literal[True]


def add_routes(app: FastAPI, open_requests: OpenRequests) -> None:
    @app.get("/requests")
    async def list_open_requests() -> OpenRequestList:
        """The running and waiting requests of all routers, oldest first. For operators."""
        listings, complete = await open_requests.gather()
        requests = [request for listing in listings for request in listing.requests]
        return {
            "requests": sorted(requests, key=lambda request: -request.age_s),
            "total": sum(listing.total for listing in listings),
            "complete": complete,
        }

    @app.post("/requests/{id}/stop")
    async def stop_open_request(id: str) -> Stopped:
        """End any tenant's request with an error, by its `id` in the list. For operators."""
        if not await open_requests.stop(id):
            raise HTTPException(404, f"No open request has the id {id[:200]!r}")
        return {"id": id, "stopped": True}
