"""Sends a generation to its client, whole or as a stream."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from pydantic_core import to_json
from starlette.responses import Response

from router.api.access import POOL_HEADER, REPLICA_HEADER
from router.api.common.sse import EventStream
from router.context.request import RequestContext
from router.pipelines.request_group import RequestGroup

_MAX_OMISSIONS = 32

_Stream = Callable[[AsyncIterator[bytes], AsyncExitStack, Mapping[str, str]], Response]


async def respond(
    start: AbstractAsyncContextManager[RequestGroup],
    format_reply: Callable[[RequestGroup], Awaitable[object] | AsyncIterator[bytes]],
    stream: _Stream = EventStream,
) -> Response:
    """`format_reply` gives an awaitable of the JSON reply, or a generator of events."""
    async with AsyncExitStack() as resources:
        generation = await resources.enter_async_context(start)
        headers, reply = reply_headers(generation), format_reply(generation)
        if isinstance(reply, AsyncIterator):
            generation.context.streamed = True
            return stream(reply, resources.pop_all(), headers)
        return json_response(await reply, headers)


def origin_headers(context: RequestContext) -> dict[str, str]:
    """Where the first output came from."""
    origin = next(iter(context.origins), None)
    return {POOL_HEADER: origin.pool, REPLICA_HEADER: origin.replica} if origin else {}


def omission_headers(context: RequestContext) -> dict[str, str]:
    """The kinds of thing that the request has and the model did not get."""
    kinds = sorted(context.omitted)[:_MAX_OMISSIONS]
    return {"x-tokenyard-omitted": ", ".join(kinds)} if kinds else {}


def reply_headers(generation: RequestGroup) -> dict[str, str]:
    headers = origin_headers(generation.context) | omission_headers(generation.context)
    if generation.dropped_messages:
        headers["x-tokenyard-dropped-messages"] = str(generation.dropped_messages)
    return headers


def json_response(reply: object, headers: Mapping[str, str] | None = None) -> Response:
    body = to_json(reply, inf_nan_mode="null")
    return Response(body, headers=headers, media_type="application/json")
