"""The routes under /v1."""

import time

from fastapi import APIRouter, Request, Response

from router.api.common import openai_shapes
from router.api.common.body import read_body
from router.api.common.chat_request import ChatRequest
from router.api.openai.completions import CompletionRequest
from router.api.openai.embeddings import EmbeddingList, EmbeddingRequest, create_embeddings
from router.api.openai.handlers import create_chat_completion, create_completion
from router.api.openai.model_cards import model_card
from router.api.openapi import documented
from router.api.scope import context_of
from router.inference import Inference


def routes(inference: Inference) -> APIRouter:
    api = APIRouter(prefix="/v1")
    created = int(time.time())

    @api.post("/chat/completions")
    @documented(body=ChatRequest, reply=openai_shapes.ChatCompletion, event=openai_shapes.ChatEvent)
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        return await create_chat_completion(inference, context_of(request), body)

    @api.post("/completions")
    @documented(
        body=CompletionRequest, reply=openai_shapes.Completion, event=openai_shapes.CompletionEvent
    )
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        return await create_completion(inference, context_of(request), body)

    @api.post("/embeddings")
    @documented(body=EmbeddingRequest, reply=EmbeddingList)
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingRequest)
        return await create_embeddings(inference, context_of(request), body)

    @api.get("/models")
    async def list_models(request: Request) -> openai_shapes.ModelList:
        models, key = inference.models, context_of(request).caller.key
        return {
            "object": "list",
            "data": [
                model_card(name, models.candidates(name, key), created)
                for name in models.names(key)
            ],
        }

    @api.get("/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> openai_shapes.ModelCard:
        entries = inference.models.candidates(name, context_of(request).caller.key)
        return model_card(name, entries, created)

    return api
