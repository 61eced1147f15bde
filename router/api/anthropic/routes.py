"""The routes under /v1/messages."""

import asyncio

from fastapi import APIRouter, Request, Response

from router.api.anthropic.reply import MessageFormatter
from router.api.anthropic.request import CountTokensRequest, MessagesRequest
from router.api.anthropic.shapes import Event, MessageReply, TokenCount
from router.api.common.body import read_body
from router.api.common.respond import respond
from router.api.openapi import documented
from router.api.scope import context_of
from router.context.request import RequestContext
from router.inference import Inference


def routes(inference: Inference) -> APIRouter:
    api = APIRouter(prefix="/v1/messages")

    @api.post("", name="create_message")
    @documented(body=MessagesRequest, reply=MessageReply, event=Event)
    async def messages(request: Request) -> Response:
        body = await read_body(request, MessagesRequest)
        return await create_message(inference, context_of(request), body)

    @api.post("/count_tokens")
    @documented(body=CountTokensRequest, reply=TokenCount)
    async def count_tokens(request: Request) -> TokenCount:
        """The length of the prompt, for which a replica is asked only if it has images."""
        body = await read_body(request, CountTokensRequest)
        return {"input_tokens": await _input_tokens(inference, context_of(request), body)}

    return api


async def create_message(
    inference: Inference, context: RequestContext, body: MessagesRequest
) -> Response:
    served = await inference.models.open(context, body.model)
    formatter = MessageFormatter(body, served.name)
    start = inference.generate(context, served, body.task())
    return await respond(start, formatter.events if body.stream else formatter.whole)


async def _input_tokens(
    inference: Inference, context: RequestContext, body: CountTokensRequest
) -> int:
    served = await inference.models.open(context, body.model)
    return await inference.prompt_length(context, served, await asyncio.to_thread(body.task))
