"""Reading text that has not all arrived.

A reader is a generator that yields when it needs more text. It decides nothing until the text
at hand settles the question, so chunking cannot change its result. It looks ahead only a bounded
distance and never goes back, so its time is linear.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

from router.formats.parser.dialect import MARKER, PLACEHOLDER

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

# A longer run of whitespace is not part of any framing.
MAX_GAP = 64
_GAP = rf"[ \t\r\n]{{0,{MAX_GAP}}}"
_ANY_ID = r"[A-Za-z0-9_.:-]{0,128}"
SPACE = re.compile(r"[ \t\r\n]*")


class BrokenCallError(Exception):
    """The text at the cursor cannot continue the call."""


def words(framing: str) -> list[str]:
    """The parts of some framing between which whitespace is free."""
    parts = (part for each in MARKER.split(framing) for part in PLACEHOLDER.split(each))
    return [word for part in parts for word in part.split()]


def _or_end(text: str) -> str:
    """A pattern for `text`, or for as much of it as the input has room for."""
    if PLACEHOLDER.fullmatch(text):
        return _ANY_ID
    return "".join(rf"(?:{re.escape(character)}|\Z)" for character in text)


@cache
def _phrase(framing: str, line: bool) -> re.Pattern[str]:
    """Matches the framing or a cut-off start of it. Only the whole sets group 1."""
    parts = words(framing)
    if line and framing.endswith("\n"):
        lead = "".join(_GAP + _or_end(part) for part in parts)
        return re.compile(rf"{lead}\r?(?:(\n)|\Z)")
    if not parts:
        return re.compile("()")
    lead = "".join(_GAP + _or_end(part) for part in parts[:-1])
    return re.compile(rf"{lead}{_GAP}{_or_end(parts[-1][:-1])}(?:({re.escape(parts[-1][-1])})|\Z)")


@cache
def _finder(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(text[0]) + _or_end(text[1:]) for text in texts) or "(?!)")


class Cursor:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.position = 0
        self.ended = ended
        self.before = "\n"  # The character before `text`.
        self.taken: list[str] | None = None  # If set, it gets a copy of what `take` returns.
        self._mark = 0
        self._passed: list[str] = []

    @property
    def at_line_start(self) -> bool:
        return (self.text[self.position - 1] if self.position else self.before) == "\n"

    def feed(self, text: str) -> None:
        if self.position:
            self.before = self.text[self.position - 1]
        if self._mark < self.position:
            self._passed.append(self.text[self._mark : self.position])
        self.text = self.text[self.position :] + text
        self.position = self._mark = 0

    def take(self) -> str:
        """All that was read since the last call."""
        text = self.text[self._mark : self.position]
        self._mark = self.position
        if self._passed:
            text = "".join(self._passed) + text
            self._passed.clear()
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters. Fewer than `count` only at the end of the output."""
        while len(self.text) - self.position < count and not self.ended:
            yield
        return self.text[self.position : self.position + count]

    def sees(self, texts: Iterable[str], *, after_gap: bool = False) -> Reading[str | None]:
        """The first of `texts` that comes next, exactly as written."""
        gap = 0
        while after_gap and gap < MAX_GAP and (yield from self.peek(gap + 1))[gap:].isspace():
            gap += 1
        for text in texts:
            while not self.text.startswith(text, start := self.position + gap):
                cut_off = len(self.text) - start < len(text) and text.startswith(self.text[start:])
                if self.ended or not cut_off:
                    break
                yield
            else:
                return text
        return None

    def accept(self, *texts: str) -> Reading[str | None]:
        text = yield from self.sees(texts)
        self.position += len(text or "")
        return text

    def framing_end(
        self, framing: str, *, line: bool = False, or_cut_off: bool = False
    ) -> Reading[int | None]:
        """Where the framing ends, if it comes next. `line` demands its final newline."""
        pattern = _phrase(framing, line)
        while match := pattern.match(self.text, self.position):
            if match.lastindex or (self.ended and or_cut_off):
                return match.end()
            if self.ended:
                break
            yield
        return None

    def skip(self, *framings: str, line: bool = False, or_cut_off: bool = False) -> Reading[bool]:
        """Read past the first of `framings` that comes next."""
        for framing in framings:
            end = yield from self.framing_end(framing, line=line, or_cut_off=or_cut_off)
            if end is not None:
                self.position = end
                return True
        return False

    def expect(self, *framings: str) -> Reading[None]:
        if not (yield from self.skip(*framings)):
            raise BrokenCallError

    def copy(self, run: re.Pattern[str], write: Write) -> Reading[None]:
        """Pass on characters for as long as they belong to `run`, a repeated character class."""
        while True:
            if (match := run.match(self.text, self.position)) and match[0]:
                self.position = match.end()
                write(match[0])
            if self.position < len(self.text) or self.ended:
                return
            yield

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def copy_until(self, stops: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Pass on text up to one of `stops`, which is returned unread, or to the output's end."""
        find = _finder(stops).search
        while True:
            start = self.position
            match = find(self.text, start)
            self.position = match.start() if match else len(self.text)
            if start < self.position:
                write(self.text[start : self.position])
            if match:
                if stop := (yield from self.sees(stops)):
                    return stop
                self.position += 1
                write(self.text[self.position - 1])
            elif self.ended:
                return None
            else:
                yield
