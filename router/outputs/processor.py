"""Turns one sequence's token ids into an answer: detokenize, find stops, parse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.protocol.engine import Finish, TokenBatch
from router.formats.events import Call, Content, Parsed
from router.formats.parser import Dialect, Parser, call_id
from router.outputs.logprobs import LogprobsProcessor
from router.outputs.stop_checker import StopChecker
from router.tokenizer import Detokenizer, Tokenizer
from router.types.response import CallStart, Delta, FinishReason, Part, Token


@dataclass(frozen=True, slots=True)
class Parsing:
    """How a chat answer is read. A raw completion is not parsed."""

    parser: Parser
    dialect: Dialect
    earlier_calls: int
    max_calls: int | None
    streams_arguments: bool
    continues: bool  # Whether the message has begun in the prompt.


class OutputProcessor:
    def __init__(
        self,
        choice: int,
        tokenizer: Tokenizer,
        *,
        hidden: frozenset[int],
        stops: Sequence[str],
        parsing: Parsing | None,
        ends_of_turn: Sequence[str] = (),
        echo: Sequence[int] = (),
        scored: Sequence[int] = (),
        prompt_only: bool = False,
        every_token: bool = False,
    ) -> None:
        """`echo` is the prompt if it starts the answer, `scored` if its logprobs come apart."""
        self.choice = choice
        starts_text = not parsing.continues if parsing else bool(echo)
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
        self._hidden = hidden
        self._stops = StopChecker((*ends_of_turn, *stops))
        self._clients_stops = stops
        self._parsing = parsing
        self._echo = echo
        self._scored = scored
        self._prompt_only = prompt_only
        self._scores = LogprobsProcessor(tokenizer, every_token=every_token)
        self._released = 0  # Characters.
        self._calls = 0
        self._enough_calls = False
        self.completion_tokens = self.reasoning_tokens = 0

    @property
    def mean_logprob(self) -> float:
        return self._scores.total / max(self.completion_tokens, 1)

    @property
    def calls(self) -> int:
        return self._calls

    @property
    def broken_calls(self) -> int:
        return self._parsing.parser.broken_calls if self._parsing else 0

    def read(self, batch: TokenBatch) -> Delta:
        """The delta has a finish reason if the sequence ended, or if a stop string ended it."""
        if not self._scored:
            return self._read(batch)
        prompt, self._scored = self._scored, ()
        scores = (None, *batch.prompt_logprobs)
        return replace(self._read(batch), prompt=list(map(self._scores.token, prompt, scores)))

    def _read(self, batch: TokenBatch) -> Delta:
        parts, tokens = self._echoed(batch) if self._echo else ([], [])
        if self._prompt_only:
            return Delta(self.choice, parts, tokens, "length")
        for position, token in enumerate(batch.ids):
            self.completion_tokens += 1
            text = None if token in self._hidden else self._detokenizer.push(token)
            if batch.logprobs:
                self._scores.add(token, batch.logprobs[position], text)
            elif batch.inspected_tokens:
                self._scores.add_inspected_token(token, batch.inspected_tokens[position], text)
            if text is None:
                continue
            self._parse(self._stops.feed(text), parts)
            if self._stops.hit or self._enough_calls:
                break
        if self._stops.hit or self._enough_calls:
            finish = self._finish(Finish.STOP, parts)
        elif batch.finish:
            self._parse(self._stops.feed(self._detokenizer.flush()) + self._stops.flush(), parts)
            finish = self._finish(batch.finish, parts)
        else:
            if batch.logprobs or batch.inspected_tokens:
                tokens += self._scores.release(self._released)
            return Delta(self.choice, parts, tokens)
        hit = self._stops.hit
        tokens += self._scores.finish(self._released, cut=hit is not None)
        return Delta(
            self.choice, parts, tokens, finish, hit if hit in self._clients_stops else None
        )

    def _parse(self, text: str, parts: list[Part]) -> None:
        self._released += len(text)
        if self._parsing is None:
            if text:
                parts.append(Content(text))
            return
        parser = self._parsing.parser
        was_reasoning = parser.reasoning
        self._accept(parser.feed(text), self._parsing, parts)
        self.reasoning_tokens += was_reasoning or parser.reasoning

    def _accept(self, events: list[Parsed], parsing: Parsing, parts: list[Part]) -> None:
        for event in events:
            if self._enough_calls:
                return
            if not isinstance(event, Call):
                parts.append(event)
            elif self._calls == parsing.max_calls:
                self._enough_calls = True
            else:
                identifier = call_id(
                    parsing.dialect, event.name, parsing.earlier_calls + self._calls
                )
                parts.append(CallStart(event.index, identifier, event.name, event.arguments))
                self._calls += 1

    def _finish(self, finish: Finish, parts: list[Part]) -> FinishReason:
        callable_calls = False
        if parsing := self._parsing:
            cut_off = finish is not Finish.STOP or self._stops.hit in self._clients_stops
            self._accept(parsing.parser.finish(cut_off=cut_off), parsing, parts)
            # A call that broke after its start was sent cannot be taken back, only not endorsed.
            broke = parsing.streams_arguments and parsing.parser.broken_calls
            callable_calls = self._calls > 0 and not broke
        if finish is not Finish.STOP:
            return "length"  # The only reason by which every client knows that an answer was cut.
        return "tool_calls" if callable_calls else "stop"

    def _echoed(self, batch: TokenBatch) -> tuple[list[Part], list[Token]]:
        prompt, self._echo = self._echo, ()
        scores = iter((None, *batch.prompt_logprobs))
        tokens = [
            self._scores.next_token(token, next(scores, None), self._detokenizer.push(token))
            for token in prompt
        ]
        text = "".join([token.text for token in tokens])
        self._released = len(text)
        return [Content(text)], tokens
