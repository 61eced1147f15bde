"""Reading a run of calls with the framing round them."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.formats.events import Call, Content, Parsed
from router.formats.parser.bodies import Bodies
from router.formats.parser.brackets import Brackets
from router.formats.parser.cursor import BrokenCallError, Cursor, Reading
from router.formats.parser.dialect import Dialect, Form, JsonCall, NamedJson
from router.formats.parser.output import Calls, Channel
from router.types.conversation import Tool


class Sections:
    """Whole calls go to `calls`, and the text of broken ones to `content`."""

    def __init__(
        self,
        cursor: Cursor,
        dialect: Dialect,
        tools: Sequence[Tool],
        calls: Calls,
        content: Channel,
    ) -> None:
        self._cursor = cursor
        self._dialect = dialect
        self._calls = calls
        self._content = content
        self._bodies = Bodies(cursor, tools, calls)

    def read(self, forms: Sequence[Form]) -> Reading[bool | None]:
        """Read the calls that open here, if any do. Return whether the last one was whole."""
        cursor = self._cursor
        for form in forms:
            for trigger in form.triggers:
                if form.leading and not trigger:
                    opens = yield from self._bodies.sees_name()
                else:
                    opens = (yield from cursor.framing_end(trigger)) is not None
                if opens:
                    yield from cursor.skip(form.section_open)
                    return (yield from self._section(form))
        return None

    def _section(self, form: Form) -> Reading[bool]:
        cursor = self._cursor
        while True:
            whole, delimited = yield from self._call(form)
            if not delimited:
                return False
            separated = bool(form.separator.strip()) and (yield from cursor.skip(form.separator))
            if not whole:
                if separated:
                    continue
                return False
            if form.section_close and (yield from cursor.skip(form.section_close, or_cut_off=True)):
                cursor.take()
                return True
            cursor.take()
            is_listed = isinstance(form.body, JsonCall) and form.section_close
            follows = (form.open or ("{" if is_listed else "")) if form.section_open else ""
            if not (separated or (follows and (yield from cursor.framing_end(follows)))):
                return True

    def _call(self, form: Form) -> Reading[tuple[bool, bool]]:
        """Return whether the call was whole, and whether the cursor is at its end."""
        cursor = self._cursor
        framing = None
        try:
            yield from cursor.expect(form.open)
            framing = cursor.take()
            yield from self._bodies.read(form)
            yield from self._close(form)
        except BrokenCallError:
            self._calls.abandon()
            body = cursor.take()
            self._content.write((framing or "") + body)
            # This may be an answer in JSON. Nothing further inside it is a call.
            is_object = isinstance(form.body, JsonCall)
            text = (body if is_object else (framing or "") + body).lstrip()
            brackets = Brackets()
            if text.startswith(("{", "[")):
                brackets.scan(text)
                yield from brackets.copy(cursor, lambda _: self._content.write(cursor.take()))
            return False, is_object and brackets.closed
        cursor.take()
        self._calls.complete()
        self._content.framing()
        return True, True

    def _close(self, form: Form) -> Reading[None]:
        """The arguments are complete here, so the output may end anywhere in what closes them."""
        cursor = self._cursor
        closed = yield from cursor.skip(form.close, or_cut_off=True)
        if not closed and form.close not in self._dialect.ends_of_turn:
            raise BrokenCallError
        if not (form.close and closed):
            # With no closer, a brace too early would leave the other arguments outside the call.
            for more in (', "', '{ "') if isinstance(form.body, NamedJson) else (', "',):
                if (yield from cursor.framing_end(more)) is not None:
                    raise BrokenCallError
        if form.separator.strip() and form.section_close:
            for framing in (form.separator, form.section_close):
                if (yield from cursor.framing_end(framing, or_cut_off=True)) is not None:
                    return
            raise BrokenCallError


@dataclass(frozen=True, slots=True)
class Candidate:
    """Text that reads as calls, in a place where only what follows shows whether it is."""

    text: str
    calls: list[Call]
    whole: bool  # Nothing in it is broken.
    broke: bool  # A call in it broke after its arguments had begun.


class Candidates:
    """Reads calls, and sends nothing."""

    def __init__(self, cursor: Cursor, dialect: Dialect, tools: Sequence[Tool]) -> None:
        self._cursor = cursor
        self._events: list[Parsed] = []
        self._calls = Calls(self._events, dedupe=False, stream=False)
        content = Channel(Content, self._events, hold_space=False)
        self._sections = Sections(cursor, dialect, tools, self._calls, content)

    def read(self, forms: Sequence[Form]) -> Reading[Candidate]:
        """Its text is empty if no call opens here."""
        cursor, broken = self._cursor, self._calls.broken
        taken: list[str] = []
        cursor.taken = taken
        while (yield from self._sections.read(forms)):
            pass
        cursor.take()
        cursor.taken = None
        calls = [event for event in self._events if isinstance(event, Call)]
        whole = 0 < len(calls) == len(self._events)
        self._events.clear()
        return Candidate("".join(taken), calls, whole, self._calls.broken > broken)
