"""The life of an embedding request: inputs to ids, ids to an engine in packs, and vectors back."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from cluster.errors import ContextLengthError, EngineError, RequestError
from cluster.models.pooling import Embedder
from cluster.protocol.engine import (
    PoolingOutput,
    PoolingRequest,
)
from router.context.request import RequestContext
from router.context.usage import UsageEvent
from router.fleet.attempt import Started
from router.fleet.failover import Admitted, Failover
from router.inputs.processor import check_ids
from router.inputs.threads import in_thread
from router.models.model import Model
from router.tokenizer import TooManyTokensError

MAX_INPUTS = 2048
# A message to a replica costs more than a short input does, so inputs travel in packs. Each takes
# a slot, and a request only a few at a time: a large one neither fills the queue nor a replica.
PACK_INPUTS, PACK_TOKENS, PACKS_AT_ONCE = 64, 2048, 8

_SEND_TEXT = "Send text: with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."

Input = str | tuple[int, ...]
Vectors = NDArray[np.float32]  # A row for each input.


async def embed(
    context: RequestContext,
    model: Model,
    engine: Failover,
    inputs: Sequence[Input],
    dimensions: int | None,
    truncate_to: int | None,
) -> Vectors:
    """Every input is checked before any is computed. A `truncate_to` of -1 is the context."""
    embedder = model.embedder
    _check_dimensions(model, dimensions)
    if any(not isinstance(given, str) for given in inputs):
        await in_thread(inputs, lambda: _check_given_ids(model, inputs))
    limit = (await engine.ready()).context_length
    limit = min(limit, embedder.length or limit)
    cuts = truncate_to is not None or model.config.truncate_inputs
    if truncate_to is not None and 0 < truncate_to < limit:
        limit = truncate_to
    read = _start_of if cuts else _whole
    found = await in_thread(
        inputs, lambda: [read(model, given, name, limit) for name, given in _named(inputs)]
    )
    if any(len(ids) > limit for ids in found):
        context.omitted.add("input_tokens")
    encoded = [_cut(model, ids, limit) for ids in found]
    context.prompt_tokens = sum(map(len, encoded))
    outputs = await _run(context, engine, list(_packs(encoded)))
    return await asyncio.to_thread(_finish, outputs, embedder, dimensions)


def _check_dimensions(model: Model, dimensions: int | None) -> None:
    embedder, name = model.embedder, model.config.name
    if dimensions is None or dimensions == embedder.width:
        return
    trained = embedder.matryoshka_dimensions
    if dimensions > embedder.width:
        reason = f"has {embedder.width}."
    elif model.config.matryoshka:
        return
    elif not embedder.matryoshka:
        reason = (
            f"does not say that it was trained for fewer than its {embedder.width}. Leave "
            "dimensions out, or if it was, set matryoshka: true in its configuration."
        )
    elif trained and dimensions not in trained:
        reason = f"was trained for {', '.join(map(str, sorted({*trained, embedder.width})))}."
    else:
        return
    raise RequestError(f"dimensions is {dimensions}, but {name} {reason}", "dimensions")


def _named(inputs: Sequence[Input]) -> Iterator[tuple[str, Input]]:
    for index, given in enumerate(inputs):
        yield f"input[{index}]" if len(inputs) > 1 else "the input", given


def _check_given_ids(model: Model, inputs: Sequence[Input]) -> None:
    """Ids do not say whose they are. Only the tokens round them tell this model's from others'."""
    first, last = tuple(model.tokenizer.leading_ids), tuple(model.tokenizer.trailing_ids)
    for name, ids in _named(inputs):
        if isinstance(ids, str) or not ids:
            continue
        if not first and not last:
            raise RequestError(
                f"{model.config.name} takes no token ids: it puts no token round a text, so its "
                f"own cannot be told from another tokenizer's. {_SEND_TEXT}",
                "input",
            )
        end = max(len(ids) - len(last), len(first))
        if ids[: len(first)] != first or ids[end:] != last:
            framing = ", ".join(map(str, (*first, "...", *last)))
            raise RequestError(
                f"The token ids in {name} seem to be another tokenizer's: those of "
                f"{model.config.name} have the form [{framing}]. {_SEND_TEXT}",
                "input",
            )
        check_ids(model, ids, "input")


def _whole(model: Model, given: Input, name: str, limit: int) -> Sequence[int]:
    try:
        ids = _encode(model, given, name, limit)
    except TooManyTokensError:
        raise _too_long(limit, name, "more than that") from None
    if len(ids) > limit:
        raise _too_long(limit, name, len(ids))
    return ids


def _start_of(model: Model, given: Input, name: str, limit: int) -> Sequence[int]:
    """Of a long input, enough to lie well past the limit, so that no token before it changes."""
    length = 16 * limit
    while len(ids := _encode(model, given[:length], name, None)) < 2 * limit and length < len(
        given
    ):
        length *= 2
    return ids


def _cut(model: Model, ids: Sequence[int], limit: int) -> Sequence[int]:
    """The tokens that end an input stay, as many models pool on the last."""
    last = model.tokenizer.trailing_ids
    return ids if len(ids) <= limit else [*ids[: max(limit - len(last), 0)], *last][:limit]


def _encode(model: Model, given: Input, name: str, limit: int | None) -> Sequence[int]:
    ids: Sequence[int]
    if isinstance(given, str):
        text = model.embedder.prefix + given
        ids = model.tokenizer.encode_input(
            text.lower() if model.embedder.lowercase else text, limit
        )
    else:
        ids = given
    if not ids:
        raise RequestError(f"There is no token in {name}.", "input")
    return ids


def _too_long(limit: int, name: str, count: int | str) -> ContextLengthError:
    return ContextLengthError(
        f"This model's maximum context length is {limit} tokens, and {name} has {count}. "
        "Split it, or send truncate_prompt_tokens: -1 to embed its start.",
        "input",
        count if isinstance(count, int) else None,
    )


def _packs(encoded: list[Sequence[int]]) -> Iterator[PoolingRequest]:
    pack: list[Sequence[int]] = []
    for ids in encoded:
        if pack and (len(pack) == PACK_INPUTS or sum(map(len, pack)) + len(ids) > PACK_TOKENS):
            yield _request(pack)
            pack = []
        pack.append(ids)
    yield _request(pack)


def _request(pack: list[Sequence[int]]) -> PoolingRequest:
    return PoolingRequest(secrets.token_hex(12), tuple(map(tuple, pack)))


async def _run(
    context: RequestContext, engine: Failover, packs: list[PoolingRequest]
) -> list[PoolingOutput]:
    turns = asyncio.Semaphore(PACKS_AT_ONCE)

    async def run(pack: PoolingRequest) -> PoolingOutput:
        async with turns, aclosing(engine.run(pack)) as events:
            async for event in events:
                match event:
                    case Admitted():
                        context.usage.emit(UsageEvent(prompt=pack.prompt_tokens))
                    case Started(origin):
                        context.heard_from(origin)
                    case PoolingOutput(vectors) if len(vectors) == len(pack.inputs):
                        return event
        raise EngineError("The engine's stream ended without a vector for each input.")

    tasks = [asyncio.create_task(run(pack)) for pack in packs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _finish(outputs: list[PoolingOutput], embedder: Embedder, dimensions: int | None) -> Vectors:
    rows = [vector for output in outputs for vector in output.vectors]
    if any(len(row) != 4 * embedder.width for row in rows):
        raise EngineError(f"The engine's vectors do not have the model's {embedder.width} numbers.")
    vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), -1)[:, :dimensions]
    if not np.isfinite(vectors).all():
        raise EngineError("The model overflowed on an input. Serve it in a higher precision.")
    if not embedder.normalize:
        return vectors
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), "<f4")
