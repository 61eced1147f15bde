"""The sequences of one request, running side by side as one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Self

from cluster.errors import EngineError
from cluster.protocol.engine import Finish, GenerateRequest, TokenBatch
from router.context.request import RequestContext
from router.context.usage import PromptUsage, UsageEvent
from router.fleet.attempt import Started
from router.fleet.failover import Admitted
from router.outputs.processor import OutputProcessor
from router.pipelines.abort import AbortableEngine
from router.telemetry.request_log import spelled, transcript
from router.telemetry.request_metrics import RequestMetrics
from router.tokenizer import Tokenizer
from router.types.response import Delta, Usage


@dataclass(frozen=True, slots=True, eq=False)
class ChildRequest:
    request: GenerateRequest
    affinity_key: int
    processor: OutputProcessor
    tokens_per_delta: int | None = None


class RequestGroup:
    def __init__(
        self,
        context: RequestContext,
        metrics: RequestMetrics,
        engine: AbortableEngine,
        prompts: list[list[ChildRequest]],
        *,
        best: int | None = None,
        dropped_messages: int = 0,
    ) -> None:
        """`prompts` has the sequences of each prompt. Each is a choice, or else the `best` are."""
        self.context = context
        self._metrics = metrics
        self._engine = engine
        self._prompts = prompts
        self._sequences = [sequence for choices in prompts for sequence in choices]
        self._best = best
        self._choices = self._sequences
        self._tasks: list[asyncio.Task[None]] = []
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._said: list[Delta] = []  # Only if the request log keeps text.
        self.dropped_messages = dropped_messages  # To make the conversation fit.

    async def __aenter__(self) -> Self:
        for choices in self._prompts:
            prompt = PromptUsage(self.context.usage, len(choices[0].request.prompt), len(choices))
            self._tasks += [asyncio.create_task(self._run(each, prompt)) for each in choices]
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

    def request(self, choice: int) -> GenerateRequest:
        """What the engine was asked, for a choice."""
        return self._choices[choice].request

    def seed(self, choice: int) -> int:
        """The seed that gives a finished choice again."""
        return self.request(choice).sampling.seed

    @property
    def usage(self) -> Usage:
        usage = self.context.usage
        return Usage(
            usage.prompt,
            usage.cached,
            usage.completion,
            usage.reasoning,
            exhausted=any(
                s.processor.completion_tokens >= s.request.max_tokens != self.context.token_ceiling
                for s in self._sequences
            ),
        )

    def sum_up(self, tokenizer: Tokenizer) -> None:
        """Note in the request's context how far it got."""
        context, processors = self.context, [sequence.processor for sequence in self._sequences]
        context.unfinished = len(context.finishes) < len(processors)
        context.tool_calls = sum(processor.calls for processor in processors)
        context.broken_tool_calls = sum(processor.broken_calls for processor in processors)
        if context.keeps_text:
            context.prompts = [spelled(tokenizer, s.request.prompt) for s, *_ in self._prompts]
            context.answers = transcript(self._said, len(processors))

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

    async def _run(self, sequence: ChildRequest, prompt: PromptUsage) -> None:
        context, processor = self.context, sequence.processor
        completion, reasoning, last_time = 0, 0, None
        try:
            batches = self._batches(sequence, prompt)
            if sequence.tokens_per_delta:
                batches = regrouped(batches, sequence.tokens_per_delta)
            async with aclosing(batches):
                async for batch in batches:
                    delta = processor.read(batch)
                    self._deltas.put_nowait(delta)
                    # From the processor, as tokens past a stop string are not the client's.
                    new = processor.completion_tokens - completion
                    context.usage.emit(
                        UsageEvent(0, 0, new, processor.reasoning_tokens - reasoning)
                    )
                    completion, reasoning = completion + new, processor.reasoning_tokens
                    last_time = self._metrics.later_tokens(new, last_time)
                    if context.keeps_text:
                        self._said.append(delta)
                    if delta.finish:
                        context.finishes.append(delta.finish)
                        return
            raise EngineError("The engine's stream ended before the answer did.")
        except Exception as error:
            self._deltas.put_nowait(error)

    async def _batches(
        self, sequence: ChildRequest, prompt: PromptUsage
    ) -> AsyncGenerator[TokenBatch, None]:
        """The sequence's tokens. Its other events are dealt with here."""
        prefilled = False
        async with aclosing(self._engine.run(sequence.request, sequence.affinity_key)) as events:
            async for event in events:
                match event:
                    case TokenBatch():
                        if not prefilled and event.finish is not Finish.ABORT:
                            prompt.prefill(event.cached_tokens, event.media_tokens)
                            prefilled = True
                        yield event
                    case Admitted():
                        prompt.admit()
                    case Started(origin):
                        self.context.heard_from(origin)
                        self._metrics.first_token()
                        if sequence.tokens_per_delta and not prefilled:
                            # The reply begins, though its first tokens are held back.
                            self._deltas.put_nowait(Delta(sequence.processor.choice, [], []))


async def regrouped(
    batches: AsyncGenerator[TokenBatch, None], size: int
) -> AsyncGenerator[TokenBatch, None]:
    """The same tokens, `size` to a batch."""
    held: TokenBatch | None = None
    async with aclosing(batches):
        async for batch in batches:
            held = TokenBatch.joined([held, batch]) if held else batch
            # The last tokens go with the finish reason, even if they fill a batch.
            while len(held.ids) >= size + bool(held.finish):
                group, held = held.split(size)
                yield group
            if held.finish:
                yield held
