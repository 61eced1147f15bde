"""Reading reasoning, in which a call is a draft unless the turn ends with no closing tag."""

from collections.abc import Sequence
from dataclasses import replace

from router.formats.parser.cursor import SPACE, Cursor, Reading, words
from router.formats.parser.dialect import Dialect, Form
from router.formats.parser.output import Channel
from router.formats.parser.sections import Candidate, Candidates
from router.types.conversation import Tool


class ReasoningReader:
    """It is fed only the text before the closing tag, so no draft can swallow that tag."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool], channel: Channel) -> None:
        self._channel = channel
        self._forms = dialect.forms if tools else ()
        self._marked_forms = [form for form in self._forms if form.marked]
        self._stops = tuple(dict.fromkeys(s for form in self._forms for s in _starts(form, tools)))
        self._cursor = Cursor()
        self._candidates = Candidates(self._cursor, dialect, tools)
        self._ends_turn = False
        self._last: Candidate | None = None
        self._since_last: list[str] = []
        self._reader = self._read()

    def feed(self, text: str) -> None:
        self._cursor.feed(text)
        next(self._reader, None)

    def finish(self, *, ends_turn: bool) -> Candidate | None:
        """If the turn ends here, all from its last calls on. Whole if nothing follows them."""
        self._cursor.ended, self._ends_turn = True, ends_turn
        next(self._reader, None)
        if not (ends_turn and self._last):
            return None
        if rest := "".join(self._since_last).rstrip():
            return replace(self._last, text=self._last.text + rest, whole=False)
        return self._last

    def _write(self, text: str) -> None:
        self._cursor.take()
        self._channel.write(text)
        if self._last:
            self._since_last.append(text)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while stop := (yield from cursor.copy_until(self._stops, self._write)):
            forms = self._forms if cursor.at_line_start else self._marked_forms
            candidate = yield from self._candidates.read(forms)
            if not candidate.text:
                cursor.position += 1
                self._write(stop[0])
                continue
            space = yield from cursor.span(SPACE)
            ends_turn = not (yield from cursor.peek()) and self._ends_turn
            if not (ends_turn and candidate.whole):
                self._write(candidate.text)
            if candidate.calls or candidate.broke:
                self._last, self._since_last = candidate, []
            self._write(space)


def _starts(form: Form, tools: Sequence[Tool]) -> list[str]:
    """Text with which a call may begin."""
    if not form.triggers[0]:
        return [tool.name for tool in tools]
    starts = [words(trigger)[0] for trigger in form.triggers]
    return [*starts, form.opening] if form.opening.startswith(" ") else starts
