"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_S = 5.0


def event(data: object) -> bytes:
    # Some clients split a stream at every Unicode line break, so those travel escaped.
    return b"data: " + to_json(data, ensure_ascii=True, inf_nan_mode="null") + b"\n\n"


def named_event(data: Mapping[str, object]) -> bytes:
    """An event that is named after its data's `type`."""
    return f"event: {data['type']}\n".encode() + event(data)


class EventStream(Response):
    """Sends events as they come, and a comment whenever none has come for a while.

    It takes over `resources`, and closes them however the stream ends. A stream in another format
    gives its own `media_type`, and what to send in place of the comment.
    """

    def __init__(
        self,
        events: AsyncIterator[bytes],
        resources: AsyncExitStack,
        headers: Mapping[str, str],
        *,
        media_type: str = "text/event-stream",
        keep_alive: bytes = b": keep-alive\n\n",
    ) -> None:
        self.media_type = media_type
        self._filler = keep_alive
        self._events = events
        self._resources = resources
        self._silent = False
        self.status_code = 200
        self.background = None
        self.init_headers({**headers, "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._resources:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            keeping_alive = asyncio.create_task(self._keep_alive(send))
            try:
                async for data in self._events:
                    self._silent = False
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            finally:
                keeping_alive.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._silent:
                await send({"type": "http.response.body", "body": self._filler, "more_body": True})
