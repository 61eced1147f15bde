"""`/console` and `/v1/render`."""

import asyncio
import codecs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from typing_extensions import TypedDict

from cluster.errors import RequestError
from router.api.common.body import read_body
from router.api.common.chat_request import ChatRequest
from router.api.common.respond import json_response
from router.api.console.page import page, script
from router.api.openapi import documented
from router.api.scope import context_of
from router.inference import Inference
from router.inputs.processor import encode
from router.models.registry import Served
from router.tokenizer import TooManyTokensError
from router.types.conversation import Conversation, ToolChoice

MAX_RENDERED_TOKENS = 2**18


class RenderedToken(TypedDict):
    id: int
    text: str
    special: bool


class Rendered(TypedDict):
    model: str
    prompt: str
    tokens: list[RenderedToken]


def routes(inference: Inference) -> APIRouter:
    api = APIRouter()

    @api.get("/console", response_class=HTMLResponse)
    async def console() -> HTMLResponse:
        """The console. The page holds no data, so it needs no key."""
        return page()

    @api.get("/console/{name}.js", include_in_schema=False)
    async def console_script(name: str) -> Response:
        return script(name)

    @api.post("/v1/render")
    @documented(body=ChatRequest, reply=Rendered)
    async def render_prompt(request: Request) -> Response:
        """The prompt that a chat request becomes. No replica is asked or woken."""
        body = await read_body(request, ChatRequest)
        context = context_of(request)
        served = await inference.models.open(context, body.model)
        task = await asyncio.to_thread(body.task)
        chat, choice = await inference.conversation(context, served, task), task.tool_choice
        return await asyncio.to_thread(lambda: json_response(_rendered(served, chat, choice)))

    return api


def _rendered(served: Served, conversation: Conversation, choice: ToolChoice) -> Rendered:
    tokenizer = served.model.tokenizer
    too_many = RequestError(
        f"The prompt has more than the {MAX_RENDERED_TOKENS} tokens that are listed.", "messages"
    )
    try:
        prompt = encode(served.model, conversation, choice, MAX_RENDERED_TOKENS)
    except TooManyTokensError:
        raise too_many from None
    ids = prompt.ids
    if len(ids) > MAX_RENDERED_TOKENS:
        raise too_many
    # A character that is split over several tokens belongs to the last of them.
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    tokens = [
        RenderedToken(
            id=token,
            text=decode(tokenizer.bytes_of(token)),
            special=token in tokenizer.control_ids,
        )
        for token in ids
    ]
    return {"model": served.name, "prompt": tokenizer.unquote(prompt.text), "tokens": tokens}
