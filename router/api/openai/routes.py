"""The routes under /v1."""

import time

from fastapi import APIRouter, Request, Response

from router.api.access import caller_of
from router.api.common import openai_shapes
from router.api.common.body import parse_body
from router.api.common.chat_reply import ChatFormatter
from router.api.common.chat_request import ChatRequest
from router.api.common.reply import ResponseFormatter, streamed_reply, whole_reply
from router.api.common.respond import respond
from router.api.openai import embeddings
from router.api.openai.completions import CompletionFormatter, CompletionRequest
from router.api.openapi import documented
from router.models.registry import ModelRegistry, Served
from router.service import Service
from router.tenants.caller import Caller


def routes(service: Service) -> APIRouter:
    api = APIRouter(prefix="/v1")
    api.include_router(embeddings.routes(service))
    created = int(time.time())

    @api.post("/chat/completions")
    @documented(body=ChatRequest, reply=openai_shapes.ChatCompletion, event=openai_shapes.ChatEvent)
    async def chat_completions(request: Request) -> Response:
        caller, body = caller_of(request), parse_body(await request.body(), ChatRequest)
        served = await service.registry.open(body.model, caller.key)
        formatter = ChatFormatter(body, served.model.config.reasoning_field)
        return await _answer(service, served, caller, body, formatter)

    @api.post("/completions")
    @documented(
        body=CompletionRequest, reply=openai_shapes.Completion, event=openai_shapes.CompletionEvent
    )
    async def completions(request: Request) -> Response:
        caller, body = caller_of(request), parse_body(await request.body(), CompletionRequest)
        served = await service.registry.open(body.model, caller.key)
        return await _answer(service, served, caller, body, CompletionFormatter(body))

    @api.get("/models")
    async def list_models(request: Request) -> openai_shapes.ModelList:
        names = service.registry.names(caller_of(request).key)
        return {
            "object": "list",
            "data": [_card(service.registry, name, created) for name in names],
        }

    @api.get("/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> openai_shapes.ModelCard:
        service.registry.resolve(name, caller_of(request).key)
        return _card(service.registry, name, created)

    return api


async def _answer(
    service: Service,
    served: Served,
    caller: Caller,
    body: ChatRequest | CompletionRequest,
    formatter: ResponseFormatter,
) -> Response:
    name, start = served.name, service.generate(served, caller, body.task())
    if body.stream:
        with_usage = body.stream_options.include_usage
        return await respond(start, lambda g: streamed_reply(g, formatter, name, with_usage))
    return await respond(start, lambda g: whole_reply(g, formatter, name))


def _card(registry: ModelRegistry, name: str, created: int) -> openai_shapes.ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "tokenyard",
        "quantization": _quantization(registry, name),
    }


def _quantization(registry: ModelRegistry, name: str) -> str | None:
    """Each type among the model's pools that have run. A split has none of its own."""
    types = (
        pool.info.quantization
        for entry in registry.entries.values()
        if entry.served and name in entry.config.names
        for pool in entry.served.admission.pools.values()
        if pool.info
    )
    return ", ".join(dict.fromkeys(filter(None, types))) or None
