"""Proves a dialect, by parsing back what the template writes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from router.formats.derivation.atoms import starts_with
from router.formats.derivation.calls import shown
from router.formats.derivation.samples import ANSWER, NAMES, THOUGHT, TYPED, Samples, Turn, tools
from router.formats.events import Call, Content, Reasoning
from router.formats.parser import Dialect, Parser
from router.types.conversation import Tool, ToolCall


@dataclass(frozen=True, slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Example:
    """A turn as the template writes it, and what is in it."""

    subject: str
    text: str
    expected: Parsed

    def output(self, dialect: Dialect) -> tuple[str, bool]:
        """What a model would write, and whether its prompt has opened the reasoning."""
        text = self.text
        for end in filter(None, dialect.ends_of_turn):
            text = text.partition(end)[0]
        opened = any(
            starts_with(text.lstrip().removeprefix(self.expected.reasoning), tags.close)
            for tags in dialect.thinking
        )
        return text, opened

    def holds_in(self, dialect: Dialect) -> bool:
        text, opened = self.output(dialect)
        return parse(dialect, tools(), [text], reasoning_open=opened) == self.expected


def parse(
    dialect: Dialect, offered: Sequence[Tool], chunks: Iterable[str], *, reasoning_open: bool
) -> Parsed:
    parser = Parser(dialect, offered, reasoning_open=reasoning_open)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()
    reasoning, content = (
        "".join(event.text for event in events if isinstance(event, kind)).strip()
        for kind in (Reasoning, Content)
    )
    calls = [(call.name, json.loads(call.arguments)) for call in events if isinstance(call, Call)]
    return Parsed(reasoning, content, calls)


def examples(samples: Samples) -> Iterator[Example]:
    """Reasoning is expected only where the template writes it."""

    def example(subject: str, text: str, content: str, *calls: ToolCall) -> Example:
        loaded = [(call.name, json.loads(call.arguments)) for call in calls]
        return Example(subject, text, Parsed(THOUGHT * (THOUGHT in text), content, loaded))

    if plain := _answer(samples.turn(content=ANSWER)):
        yield example("an answer", plain, ANSWER)
    if THOUGHT in (text := samples.turn(content=ANSWER, reasoning=THOUGHT).last):
        yield example("an answer with reasoning", text, ANSWER)
    if samples.abilities.calls:
        for subject, calls in (
            ("calls with values of each type", samples.calls(TYPED, {})),
            ("a call with no arguments", samples.calls({})),
        ):
            text = shown(samples.turn(*calls, reasoning=THOUGHT), NAMES[0])
            yield example(subject, text, "", *calls)


def _answer(turn: Turn) -> str:
    """With the start that it has in the history, as a last turn may be left open to go on."""
    start = (turn.followed or turn.last).partition(ANSWER)[0]
    return start + "".join(turn.last.partition(ANSWER)[1:]) if ANSWER in turn.last else ""
