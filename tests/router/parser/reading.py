"""Running the parser to its end, and collecting what a client would have."""

import json
from dataclasses import dataclass, field

from router.formats.events import Arguments, Call, Content, Reasoning
from router.formats.parser import Parser, dialect_named
from router.formats.parser.builtin import BUILTIN

DIALECTS = [dialect.name for dialect in BUILTIN]


@dataclass
class Turn:
    content: str = ""
    reasoning: str = ""
    raw_calls: list = field(default_factory=list)
    broken: int = 0

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.raw_calls]


def read(dialect, tools, chunks, cut_off=False, **options):
    parser = Parser(dialect_named(dialect), tools, **options)
    chunks = [chunks] if isinstance(chunks, str) else chunks
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    events += parser.finish(cut_off=cut_off)
    calls = []
    for event in events:
        if isinstance(event, Call):
            assert event.index == len(calls)
            calls.append((event.name, [event.arguments]))
        elif isinstance(event, Arguments):
            assert event.index == len(calls) - 1
            calls[-1][1].append(event.text)
        else:
            assert event.text
    return Turn(
        "".join(event.text for event in events if isinstance(event, Content)),
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        [(name, "".join(pieces)) for name, pieces in calls],
        parser.broken_calls,
    )


def read_in_any_split(dialect, tools, output, **options):
    turn = read(dialect, tools, output, **options)
    for chunks in [list(output), *([output[:at], output[at:]] for at in range(0, len(output), 7))]:
        assert read(dialect, tools, chunks, **options) == turn
    return turn
