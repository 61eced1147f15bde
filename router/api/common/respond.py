"""Sends a generation to its client, whole or as a stream."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from pydantic_core import to_json
from starlette.responses import Response

from router.api.access import POOL_HEADER, REPLICA_HEADER
from router.api.common.sse import EventStream
from router.pipelines.request_group import RequestGroup
from router.telemetry.record import current_record


async def respond(
    start: AbstractAsyncContextManager[RequestGroup],
    word: Callable[[RequestGroup], Awaitable[object] | AsyncIterator[bytes]],
) -> Response:
    """`word` is a coroutine function that returns the JSON reply, or a generator of events."""
    async with AsyncExitStack() as resources:
        generation = await resources.enter_async_context(start)
        headers, reply = origin_headers(generation), word(generation)
        if isinstance(reply, AsyncIterator):
            current_record().streamed = True
            return EventStream(reply, resources.pop_all(), headers)
        return json_response(await reply, headers)


def origin_headers(generation: RequestGroup) -> dict[str, str]:
    origin = generation.origin
    headers = {POOL_HEADER: origin.pool, REPLICA_HEADER: origin.replica} if origin else {}
    if generation.dropped_messages:
        headers["x-tokenyard-dropped-messages"] = str(generation.dropped_messages)
    return headers


def json_response(reply: object, headers: Mapping[str, str] | None = None) -> Response:
    body = to_json(reply, inf_nan_mode="null")
    return Response(body, headers=headers, media_type="application/json")
