"""The routes under /v1/messages."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from router.api.access import caller_of
from router.api.anthropic.reply import MessageFormatter
from router.api.anthropic.request import CountTokensRequest, MessagesRequest
from router.api.anthropic.shapes import Event, MessageReply, TokenCount
from router.api.common.body import parse_body
from router.api.common.respond import respond
from router.api.openapi import documented
from router.inputs.processor import prompt_length
from router.inputs.threads import in_thread
from router.service import Service
from router.types.request import Task


def routes(service: Service) -> APIRouter:
    api = APIRouter(prefix="/v1/messages")

    @api.post("")
    @documented(body=MessagesRequest, reply=MessageReply, event=Event)
    async def create_message(request: Request) -> Response:
        caller, body = caller_of(request), parse_body(await request.body(), MessagesRequest)
        served = await service.registry.open(body.model, caller.key)
        formatter = MessageFormatter(body, served.name)
        start = service.generate(served, caller, body.task())
        return await respond(start, formatter.events if body.stream else formatter.whole)

    @api.post("/count_tokens")
    @documented(body=CountTokensRequest, reply=TokenCount)
    async def count_tokens(request: Request) -> TokenCount:
        """The length of the prompt, for which a replica is asked only if it has images."""
        caller, body = caller_of(request), parse_body(await request.body(), CountTokensRequest)
        served = await service.registry.open(body.model, caller.key)
        conversation, choice = await asyncio.to_thread(body.conversation), body.choice()
        if not conversation.attachments:
            count = partial(prompt_length, served.model, conversation, choice)
            return {"input_tokens": await in_thread([conversation], count)}
        task = Task((conversation,), max_tokens=0, tool_choice=choice, cache_salt=body.cache_salt)
        async with service.generate(served, caller, task) as generation:
            async for _ in generation:
                pass
            return {"input_tokens": generation.usage.prompt}

    return api
