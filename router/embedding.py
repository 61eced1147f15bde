"""The life of an embedding request: inputs to ids, ids to an engine in packs, and vectors back."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from cluster.contract import Engine, Origin, Request, TokenBatch
from cluster.embedder import Embedder
from cluster.errors import ContextLengthError, EngineError, RequestError
from router.model import Model
from router.prompting import check_ids

MAX_INPUTS = 2048
# A message to a replica costs more than a short input does, so inputs travel in packs. Each takes
# a seat, and a request only a few at a time: a large one neither fills the queue nor a replica.
PACK_INPUTS, PACK_TOKENS, PACKS_AT_ONCE = 64, 2048, 8

Input = str | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: NDArray[np.float32]  # A row for each input.
    tokens: int
    origin: Origin | None  # Where the first vector came from.


async def embed(
    model: Model, engine: Engine, inputs: Sequence[Input], dimensions: int | None
) -> Embeddings:
    """Every input is checked before any is computed."""
    embedder = model.embedder
    if dimensions and dimensions > embedder.width:
        raise RequestError(
            f"dimensions is {dimensions}, but {model.config.name} has {embedder.width}.",
            "dimensions",
        )
    encoded = await asyncio.to_thread(lambda: [_encode(model, each) for each in inputs])
    context = (await engine.info()).context_length
    _check_lengths(encoded, min(context, embedder.length or context))
    batches = await _run(engine, list(_packs(encoded)))
    vectors = await asyncio.to_thread(_finish, batches, embedder, dimensions)
    return Embeddings(vectors, sum(map(len, encoded)), batches[0].origin)


def _encode(model: Model, given: Input) -> Sequence[int]:
    if isinstance(given, str):
        text = model.embedder.prefix + given
        return model.tokenizer.encode_input(text.lower() if model.embedder.lowercase else text)
    check_ids(model, given, "input")
    return given


def _check_lengths(encoded: list[Sequence[int]], limit: int) -> None:
    for index, ids in enumerate(encoded):
        name = f"input[{index}]" if len(encoded) > 1 else "the input"
        if not ids:
            raise RequestError(f"There is no token in {name}.", "input")
        if len(ids) > limit:
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, and {name} has "
                f"{len(ids)}. Shorten or split it.",
                "input",
            )


def _packs(encoded: list[Sequence[int]]) -> Iterator[Request]:
    pack: list[Sequence[int]] = []
    for ids in encoded:
        if pack and (len(pack) == PACK_INPUTS or sum(map(len, pack)) + len(ids) > PACK_TOKENS):
            yield _request(pack)
            pack = []
        pack.append(ids)
    yield _request(pack)


def _request(pack: list[Sequence[int]]) -> Request:
    return Request(
        id=secrets.token_hex(12),
        prompt=tuple(chain.from_iterable(pack)),
        max_tokens=0,
        embed=tuple(map(len, pack)),
        topic=secrets.randbits(32),  # No replica is its home.
    )


async def _run(engine: Engine, packs: list[Request]) -> list[TokenBatch]:
    turns = asyncio.Semaphore(PACKS_AT_ONCE)

    async def run(pack: Request) -> TokenBatch:
        async with turns, aclosing(engine.generate(pack)) as batches:
            async for batch in batches:
                if len(batch.vectors) == len(pack.embed):
                    return batch
        raise EngineError("The engine's stream ended without a vector for each input.")

    tasks = [asyncio.create_task(run(pack)) for pack in packs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _finish(
    batches: list[TokenBatch], embedder: Embedder, dimensions: int | None
) -> NDArray[np.float32]:
    rows = [vector for batch in batches for vector in batch.vectors]
    if any(len(row) != 4 * embedder.width for row in rows):
        raise EngineError(f"The engine's vectors do not have the model's {embedder.width} numbers.")
    vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), -1)[:, :dimensions]
    if not np.isfinite(vectors).all():
        raise EngineError("The model overflowed on an input. Serve it in a higher precision.")
    if not embedder.normalize:
        return vectors
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), "<f4")
