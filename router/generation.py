"""The sequences of one request, running side by side as one stream of deltas."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from cluster.contract import Engine, Origin, Request
from cluster.errors import EngineError
from router.answer import Delta, Usage
from router.reader import Reader


@dataclass(frozen=True, slots=True)
class Sequence:
    request: Request
    reader: Reader


class Generation:
    def __init__(self, engine: Engine, prompts: list[list[Sequence]]) -> None:
        """`prompts` has the choices of each prompt."""
        self._engine = engine
        self._prompts = prompts
        self._sequences = [sequence for choices in prompts for sequence in choices]
        self._tasks: list[asyncio.Task[None]] = []
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self.origin: Origin | None = None  # Where the first token came from.

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._run(sequence)) for sequence in self._sequences]
        try:
            self._first = await self._next()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """Every choice's deltas, through its finish reason, or else an error."""
        delta, unfinished = self._first, len(self._sequences)
        while True:
            yield delta
            unfinished -= delta.finish is not None
            if not unfinished:
                return
            delta = await self._next()

    @property
    def usage(self) -> Usage:
        """A prompt counts once, as it was for the choice that had to compute the most of it."""
        return Usage(
            prompt=sum(len(choices[0].request.prompt) for choices in self._prompts),
            cached=sum(min(s.reader.cached_tokens for s in choices) for choices in self._prompts),
            completion=sum(sequence.reader.completion_tokens for sequence in self._sequences),
            reasoning=sum(sequence.reader.reasoning_tokens for sequence in self._sequences),
        )

    async def _next(self) -> Delta:
        item = await self._deltas.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def _run(self, sequence: Sequence) -> None:
        try:
            async with aclosing(self._engine.generate(sequence.request)) as batches:
                async for batch in batches:
                    self.origin = self.origin or batch.origin
                    delta = sequence.reader.read(batch)
                    self._deltas.put_nowait(delta)
                    if delta.finish:
                        return
            raise EngineError("The engine's stream ended before the answer did.")
        except Exception as error:
            self._deltas.put_nowait(error)
