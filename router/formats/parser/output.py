"""Turning what the parser reads into events: whitespace at the edges, and the life of a call."""

import json
from itertools import groupby

from router.formats.events import Arguments, Call, Content, Parsed, Reasoning


class Channel:
    """Content or reasoning. Whitespace between its first or last word and framing is layout."""

    def __init__(
        self, kind: type[Content | Reasoning], events: list[Parsed], *, hold_space: bool
    ) -> None:
        self._kind = kind
        self._events = events
        self._hold_space = hold_space
        self._space: list[str] = []
        self._started = False
        self._after_framing = False

    def write(self, text: str) -> None:
        if not (self._hold_space or self._after_framing):
            if text:
                self._started = True
                self._events.append(self._kind(text))
            return
        body = text.rstrip()
        if not body:
            self._space.append(text)
            return
        body, tail = (body, text[len(body) :]) if self._hold_space else (text, "")
        if self._space:
            body = "".join(self._space) + body
        if self._after_framing and not self._started:
            # The first line keeps its indentation, if it is a line of its own.
            words = body.lstrip()
            _, newline, indentation = body[: -len(words)].rpartition("\n")
            body = indentation + words if newline else words
        self._events.append(self._kind(body))
        self._space = [tail] if tail else []
        self._started, self._after_framing = True, False

    def framing(self) -> None:
        self._after_framing = True

    def header(self) -> None:
        """A header ends at a known place, so whatever follows it is text."""
        if not self._started:
            self._space.clear()
            self._after_framing = False

    def finish(self) -> None:
        if not self._after_framing and (space := "".join(self._space)):
            self._events.append(self._kind(space))


class Calls:
    def __init__(self, events: list[Parsed], *, dedupe: bool, stream: bool) -> None:
        self.broken = 0
        self._events = events
        self._dedupe = dedupe
        self._stream = stream
        self._seen: dict[str, set[str]] = {}
        self._index = 0
        self._name: str | None = None
        self._pieces: list[str] = []
        self._streaming = False

    def begin(self, name: str) -> None:
        self._name = name
        self._pieces = []
        # A call that may turn out to be a repeat has to wait.
        self._streaming = self._stream and name not in self._seen
        if self._streaming:
            self._events.append(Call(self._index, name, ""))

    def write(self, text: str) -> None:
        self._pieces.append(text)
        if self._streaming:
            self._events.append(Arguments(self._index, text))

    def complete(self) -> None:
        name, self._name = self._name, None
        assert name is not None
        arguments = "".join(self._pieces)
        if self._dedupe and self._is_repeat(name, arguments):
            return
        if not self._streaming:
            self._events.append(Call(self._index, name, arguments))
        self._index += 1

    def abandon(self) -> None:
        if self._name is not None:
            self._name = None
            self.broken += 1
            self._index += self._streaming

    def _is_repeat(self, name: str, arguments: str) -> bool:
        # int() refuses very long numbers. NaN, which no call contains, tells digits from a string.
        value = json.loads(arguments, parse_int=lambda digits: [float("nan"), digits])
        key = json.dumps(value, sort_keys=True)
        seen = self._seen.setdefault(name, set())
        repeat = key in seen
        seen.add(key)
        return repeat


def merged(events: list[Parsed]) -> list[Parsed]:
    """The same events, with neighbouring pieces of one text joined."""
    result: list[Parsed] = []
    for _, group in groupby(events, type):
        run = list(group)
        text = "".join(event.text for event in run if not isinstance(event, Call))
        match run[0]:
            case Call():
                result += run
            case Arguments(index):
                result.append(Arguments(index, text))
            case first:
                result.append(type(first)(text))
    return result
