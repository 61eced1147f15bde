"""Turns one sequence's token ids into an answer: detokenize, find stops, parse."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.contract import Finish, Logprobs, TokenBatch
from router.answer import CallStart, Delta, FinishReason, Part, Token
from router.formats.events import Call, Content, Parsed
from router.formats.parser import Dialect, Parser, call_id
from router.stops import Stops
from router.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True, slots=True)
class Parsing:
    """How a chat answer is read. A raw completion is not parsed."""

    parser: Parser
    dialect: Dialect
    earlier_calls: int
    max_calls: int | None
    streams_arguments: bool


class Reader:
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
        prompt_only: bool = False,
    ) -> None:
        self._choice = choice
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, starts_text=bool(parsing or echo))
        self._hidden = hidden
        self._stops = Stops((*ends_of_turn, *stops))
        self._clients_stops = stops
        self._parsing = parsing
        self._echo = echo
        self._prompt_only = prompt_only
        # A token's logprobs wait for its text, or they would give a stop string away.
        self._waiting: deque[Token] = deque()
        self._decoded = self._released = 0
        self._calls = 0
        self._enough_calls = False
        self.completion_tokens = self.reasoning_tokens = self.cached_tokens = 0

    def read(self, batch: TokenBatch) -> Delta:
        """The delta has a finish reason if the sequence ended, or if a stop string ended it."""
        self.cached_tokens = self.cached_tokens or batch.cached_tokens
        parts, tokens = self._echoed(batch) if self._echo else ([], [])
        if self._prompt_only:
            return Delta(self._choice, parts, tokens, "length")
        for position, token in enumerate(batch.ids):
            self.completion_tokens += 1
            if token in self._hidden:
                continue
            if batch.logprobs:
                self._waiting.append(self._scored(token, batch.logprobs[position]))
            text = self._detokenizer.push(token)
            self._decoded += len(text)
            self._parse(self._stops.feed(text), parts)
            if self._stops.hit or self._enough_calls:
                break
        finish = None
        if self._stops.hit or self._enough_calls:
            finish = self._finish(Finish.STOP, parts)
        elif batch.finish:
            self._parse(self._stops.feed(self._detokenizer.flush()) + self._stops.flush(), parts)
            finish = self._finish(batch.finish, parts)
        ended = finish and not self._stops.hit
        while self._waiting and (ended or self._waiting[0].offset < self._released):
            tokens.append(self._waiting.popleft())
        stop = self._stops.hit if finish and self._stops.hit in self._clients_stops else None
        return Delta(self._choice, parts, tokens, finish, stop)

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
            self._accept(parsing.parser.finish(), parsing, parts)
            # A call that broke after its start was sent cannot be taken back, only not endorsed.
            broke = parsing.streams_arguments and parsing.parser.broken_calls
            callable_calls = self._calls > 0 and not broke
        if finish is Finish.LENGTH:
            return "length"
        return "tool_calls" if callable_calls else "stop"

    def _echoed(self, batch: TokenBatch) -> tuple[list[Part], list[Token]]:
        prompt, self._echo = self._echo, ()
        scores = (None, *batch.prompt_logprobs)
        pieces, tokens = [], []
        for position, token in enumerate(prompt):
            if position < len(scores):
                tokens.append(self._scored(token, scores[position]))
            pieces.append(self._detokenizer.push(token))
            self._decoded += len(pieces[-1])
        self._released = self._decoded
        return [Content("".join(pieces))], tokens

    def _scored(self, token: int, logprobs: Logprobs | None) -> Token:
        spell = self._tokenizer.bytes_of
        if logprobs is None:
            return Token(spell(token), None, (), self._decoded)
        alternatives = tuple(Token(spell(other), logprob) for other, logprob in logprobs.top)
        return Token(spell(token), logprobs.chosen, alternatives, self._decoded)
