"""The embeddings request and its reply."""

import asyncio
import base64
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from router.api.access import POOL_HEADER, REPLICA_HEADER, caller_of
from router.api.common.body import Body, parse_body
from router.api.common.options import CacheSalt
from router.api.common.prompts import RawPrompts
from router.api.memory import lease_of
from router.api.openapi import documented
from router.pipelines.embed import MAX_INPUTS, Embeddings, Input
from router.service import Service

# What a number of the reply takes, in all its copies.
_NUMBER_BYTES = {"float": 56, "base64": 24}


def _not_too_many(inputs: tuple[Input, ...]) -> tuple[Input, ...]:
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"it has {len(inputs)} inputs: send at most {MAX_INPUTS} in a request")
    return inputs


class EmbeddingRequest(Body):
    model: str | None = None
    input: Annotated[RawPrompts, AfterValidator(_not_too_many)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, strict=True)
    cache_salt: CacheSalt | None = None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage


def routes(service: Service) -> APIRouter:
    api = APIRouter()

    @api.post("/embeddings")
    @documented(body=EmbeddingRequest, reply=EmbeddingList)
    async def embeddings(request: Request) -> Response:
        caller, body = caller_of(request), parse_body(await request.body(), EmbeddingRequest)
        caller = caller.salted(body.cache_salt)
        served = await service.registry.open(body.model, caller.key)
        numbers = len(body.input) * served.model.embedder.width
        lease_of(request).add(numbers * _NUMBER_BYTES[body.encoding_format])
        result = await service.embed(served, caller, body.input, body.dimensions)
        # Writing out millions of numbers must not stall the router's streams.
        return await asyncio.to_thread(_reply, result, served.name, body)

    return api


def _reply(result: Embeddings, model: str, body: EmbeddingRequest) -> Response:
    packed = body.encoding_format == "base64"
    rows = (
        base64.b64encode(row.tobytes()).decode() if packed else row.tolist()
        for row in result.vectors
    )
    # Row by row, since one call for them all would hold the GIL throughout.
    data = b",".join(
        to_json(Embedding(object="embedding", index=index, embedding=row))
        for index, row in enumerate(rows)
    )
    usage = to_json(EmbeddingUsage(prompt_tokens=result.tokens, total_tokens=result.tokens))
    reply = b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % (data, to_json(model), usage)
    origin = result.origin
    headers = {POOL_HEADER: origin.pool, REPLICA_HEADER: origin.replica} if origin else {}
    return Response(reply, headers=headers, media_type="application/json")
