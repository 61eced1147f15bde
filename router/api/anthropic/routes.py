"""The routes under /v1/messages."""

import asyncio

from fastapi import APIRouter, Request, Response

from router.api.access import caller_of
from router.api.anthropic.reply import Wording
from router.api.anthropic.request import CountTokensRequest, MessagesRequest
from router.api.anthropic.shapes import Event, MessageReply, TokenCount
from router.api.body import parse_body
from router.api.openapi import documented
from router.api.respond import respond
from router.model import Model
from router.prompting import render
from router.service import Service


def routes(service: Service) -> APIRouter:
    api = APIRouter(prefix="/v1/messages")

    @api.post("")
    @documented(body=MessagesRequest, reply=MessageReply, event=Event)
    async def create_message(request: Request) -> Response:
        caller, body = caller_of(request), parse_body(await request.body(), MessagesRequest)
        served = await service.catalog.open(body.model, caller.key)
        wording = Wording(body, served.model.config.name)
        start = service.generate(served, caller, body.task())
        return await respond(start, wording.events if body.stream else wording.whole)

    @api.post("/count_tokens")
    @documented(body=CountTokensRequest, reply=TokenCount)
    async def count_tokens(request: Request) -> TokenCount:
        """The length of the prompt, even one past the context. No replica is asked or woken."""
        caller, body = caller_of(request), parse_body(await request.body(), CountTokensRequest)
        served = await service.catalog.open(body.model, caller.key)
        return {"input_tokens": await asyncio.to_thread(_count, served.model, body)}

    return api


def _count(model: Model, body: CountTokensRequest) -> int:
    prompt = render(model, body.conversation(), body.choice())
    return len(model.tokenizer.encode_rendered(prompt))
