"""The sequences of one request, running side by side as one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Self

from cluster.errors import EngineError
from cluster.protocol.engine import Engine, Logprobs, Origin, Request, TokenBatch
from cluster.protocol.inspection import TokenInspection
from router.outputs.processor import OutputProcessor
from router.telemetry.record import Meter, current_record
from router.telemetry.request_log import spelled, transcript
from router.tokenizer import Tokenizer
from router.types.response import Delta, Usage


@dataclass(frozen=True, slots=True, eq=False)
class ChildRequest:
    request: Request
    processor: OutputProcessor
    tokens_per_delta: int | None = None


class RequestGroup:
    def __init__(
        self,
        engine: Engine,
        prompts: list[list[ChildRequest]],
        *,
        best: int | None = None,
        dropped_messages: int = 0,
    ) -> None:
        """`prompts` has the sequences of each prompt. Each is a choice, or else the `best` are."""
        self._engine = engine
        self._prompts = prompts
        self._sequences = [sequence for choices in prompts for sequence in choices]
        self._best = best
        self._choices = self._sequences
        self._tasks: list[asyncio.Task[None]] = []
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._record = current_record()
        self._said: list[Delta] = []  # Only if the request log keeps text.
        self.origin: Origin | None = None  # Where the first token came from.
        self.dropped_messages = dropped_messages  # To make the conversation fit.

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

    def __aiter__(self) -> AsyncIterator[Delta]:
        """Every choice's deltas, through its finish reason, or else an error."""
        return self._as_they_come() if self._best is None else self._likeliest_first()

    def request(self, choice: int) -> Request:
        """What the engine was asked, for a choice."""
        return self._choices[choice].request

    def seed(self, choice: int) -> int:
        """The seed that gives a finished choice again."""
        return self.request(choice).sampling.seed

    @property
    def usage(self) -> Usage:
        """A prompt counts once, as it was for the choice that had to compute the most of it."""
        return Usage(
            prompt=sum(len(s.request.prompt) + s.processor.media_tokens for s, *_ in self._prompts),
            cached=sum(
                min(s.processor.cached_tokens for s in choices) for choices in self._prompts
            ),
            completion=sum(sequence.processor.completion_tokens for sequence in self._sequences),
            reasoning=sum(sequence.processor.reasoning_tokens for sequence in self._sequences),
            exhausted=any(
                s.processor.completion_tokens >= s.request.max_tokens for s in self._sequences
            ),
        )

    def sum_up(self, tokenizer: Tokenizer) -> None:
        """Note in the request's record how far it got."""
        record, processors = self._record, [sequence.processor for sequence in self._sequences]
        record.unfinished = len(record.finishes) < len(processors)
        record.usage = self.usage if self.origin else None
        record.tool_calls = sum(processor.calls for processor in processors)
        record.broken_tool_calls = sum(processor.broken_calls for processor in processors)
        if record.keeps_text:
            record.prompts = [spelled(tokenizer, s.request.prompt) for s, *_ in self._prompts]
            record.answers = transcript(self._said, len(processors))

    async def _as_they_come(self) -> AsyncIterator[Delta]:
        delta, unfinished = self._first, len(self._sequences)
        while True:
            yield delta
            unfinished -= delta.finish is not None
            if not unfinished:
                return
            delta = await self._next()

    async def _likeliest_first(self) -> AsyncIterator[Delta]:
        """By logprob per token, so nothing is known until every sequence has ended."""
        deltas: dict[ChildRequest, list[Delta]] = {sequence: [] for sequence in self._sequences}
        async for delta in self._as_they_come():
            deltas[self._sequences[delta.choice]].append(delta)
        self._choices = [
            sequence
            for rivals in self._prompts
            for sequence in sorted(rivals, key=lambda s: -s.processor.mean_logprob)[: self._best]
        ]
        for choice, sequence in enumerate(self._choices):
            for delta in deltas[sequence]:
                yield replace(delta, choice=choice)

    async def _next(self) -> Delta:
        item = await self._deltas.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def _run(self, sequence: ChildRequest) -> None:
        record, meter = self._record, Meter(self._record)
        try:
            batches = self._engine.generate(sequence.request)
            if sequence.tokens_per_delta:
                batches = regrouped(batches, sequence.tokens_per_delta)
            async with aclosing(batches):
                async for batch in batches:
                    if batch.origin:
                        self.origin = self.origin or batch.origin
                        record.heard_from(batch.origin)
                    delta = sequence.processor.read(batch)
                    self._deltas.put_nowait(delta)
                    meter.advance_to(sequence.processor.completion_tokens)
                    if record.keeps_text:
                        self._said.append(delta)
                    if delta.finish:
                        record.finishes.append(delta.finish)
                        return
            raise EngineError("The engine's stream ended before the answer did.")
        except Exception as error:
            self._deltas.put_nowait(error)


async def regrouped(
    batches: AsyncGenerator[TokenBatch, None], size: int
) -> AsyncGenerator[TokenBatch, None]:
    """The same tokens, `size` to a batch, after an empty batch that lets the reply begin."""
    ids: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    inspected_tokens: tuple[TokenInspection, ...] = ()
    begun = False
    async with aclosing(batches):
        async for batch in batches:
            if not begun:
                begun = True
                yield replace(batch, ids=(), logprobs=(), inspected_tokens=(), finish=None)
            ids, logprobs = ids + batch.ids, logprobs + batch.logprobs
            inspected_tokens += batch.inspected_tokens
            # The last tokens go with the finish reason, even if they fill a batch.
            ready = max(len(ids) - bool(batch.finish), 0) // size * size
            for at in range(0, ready, size):
                group = slice(at, at + size)
                yield TokenBatch(
                    ids[group], logprobs[group], inspected_tokens=inspected_tokens[group]
                )
            ids, logprobs, inspected_tokens = (
                ids[ready:],
                logprobs[ready:],
                inspected_tokens[ready:],
            )
            if batch.finish:
                yield TokenBatch(ids, logprobs, batch.finish, inspected_tokens=inspected_tokens)
