"""The router's ASGI application."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from router.api.access import Access
from router.api.connection import Connection
from router.api.openai import routes as openai
from router.api.openai.errors import refusal
from router.service import Service
from router.status import Survey, status


def build_app(service: Service, survey: Callable[[], Awaitable[Survey]]) -> FastAPI:
    app = FastAPI(title="Tokenyard", openapi_url=None)
    app.include_router(openai.routes(service))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """A router has its configuration before it listens, and no single model holds it back."""
        return {"status": "ready"}

    @app.get("/status")
    async def describe() -> dict[str, Any]:
        return status(service, await survey())

    @app.exception_handler(HTTPException)
    async def refuse_route(_: object, error: HTTPException) -> Any:
        return refusal(error)

    app.add_middleware(Access, service=service)
    app.add_middleware(
        Connection, max_body_bytes=lambda: service.config.limits.max_body_bytes, refusal=refusal
    )
    return app
