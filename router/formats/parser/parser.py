"""The parser: a model's output goes in, in chunks of any size, and events come out."""

from collections.abc import Sequence

from router.conversation import Tool
from router.formats.events import Content, Parsed, Reasoning
from router.formats.parser.bodies import Bodies
from router.formats.parser.brackets import Brackets
from router.formats.parser.cursor import BrokenCallError, Cursor, Reading, words
from router.formats.parser.dialect import Dialect, Form, JsonCall
from router.formats.parser.output import Calls, Channel, merged


class Parser:
    """Splits one turn into reasoning, content and calls.

    `constrained` says that a grammar shapes the answer. Once it has begun, all of it is content.
    `begun` is the text of the message that the prompt already holds.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Sequence[Tool],
        *,
        reasoning_open: bool = False,
        dedupe: bool = False,
        stream_arguments: bool = False,
        constrained: bool = False,
        begun: str = "",
    ) -> None:
        self.reasoning = reasoning_open  # Whether the output so far ends inside reasoning.
        self._dialect = dialect
        self._constrained = constrained
        self._forms = dialect.forms if tools else ()
        self._inline_forms = [form for form in self._forms if not form.leading]
        self._cursor = Cursor()
        self._events: list[Parsed] = []
        self._content = Channel(Content, self._events, hold_space=bool(tools))
        self._thoughts = Channel(Reasoning, self._events, hold_space=True)
        self._calls = Calls(self._events, dedupe=dedupe, stream=stream_arguments)
        self._bodies = Bodies(self._cursor, tools, self._calls)
        triggers = [trigger for form in self._inline_forms for trigger in form.triggers]
        stops = [words(framing)[0] for framing in (*triggers, *dialect.headers.next)]
        # A brace starts JSON, in whose strings a marker is only text.
        self._stops = tuple(dict.fromkeys([*stops, "{"])) if stops else ()
        self._reader = self._turn()

    @property
    def broken_calls(self) -> int:
        """How many calls broke or were cut off after their arguments had begun."""
        return self._calls.broken

    def feed(self, text: str) -> list[Parsed]:
        self._cursor.feed(text)
        return self._advance()

    def finish(self) -> list[Parsed]:
        """Say that the output has ended, and get all that was held back."""
        self._cursor.ended = True
        return self._advance()

    def _advance(self) -> list[Parsed]:
        next(self._reader, None)
        events = merged(self._events) if len(self._events) > 1 else self._events.copy()
        self._events.clear()
        return events

    def _turn(self) -> Reading[None]:
        if self.reasoning:
            # Some models write the tag again, though the prompt has it.
            yield from self._cursor.skip(*(tags.open for tags in self._dialect.thinking))
            yield from self._think(tuple(tags.close for tags in self._dialect.thinking))
        else:
            yield from self._reasoning()
        while (yield from self._message()):
            pass
        self._content.finish()

    def _reasoning(self) -> Reading[bool]:
        for tags in self._dialect.thinking:
            if (yield from self._cursor.skip(tags.open)):
                yield from self._think((tags.close,))
                return True
        return False

    def _think(self, closers: tuple[str, ...]) -> Reading[None]:
        def write(text: str) -> None:
            self._cursor.take()
            self._thoughts.write(text)

        self.reasoning = True
        self._thoughts.framing()
        self._content.framing()
        if closer := (yield from self._cursor.copy_until(closers, write)):
            self._cursor.position += len(closer)
            self.reasoning = False
            if self._constrained:  # A grammar allows only this before the answer itself.
                yield from self._cursor.accept("\n\n", "\n")
                self._content.header()
        self._cursor.take()

    def _message(self) -> Reading[bool]:
        """Read a message from its header on. Return whether another follows."""
        cursor, headers = self._cursor, self._dialect.headers
        if (yield from cursor.skip(*headers.next)):
            return True
        if headers.next and (yield from self._reasoning()):
            return True
        # An answer's header may read like a tool's name, but a bare newline proves nothing.
        framed = [header for header in headers.answer if header.strip()]
        if (yield from cursor.skip(*framed, line=True)):
            cursor.take()
            self._content.header()
        else:
            while (called := (yield from self._any_calls(self._forms))) is True:
                if (yield from cursor.skip(*headers.next)):
                    return True
            if called is None:
                yield from cursor.skip(*headers.answer, line=True)
                cursor.take()
        if self._constrained:
            yield from cursor.copy_until((), self._write)
            return False
        return (yield from self._prose())

    def _write(self, _: str = "") -> None:
        """Whatever has been read, and not taken as framing, is content."""
        self._content.write(self._cursor.take())

    def _prose(self) -> Reading[bool]:
        """Read text and the calls in it. Return whether another message follows."""
        cursor = self._cursor
        if self._stops and (yield from cursor.sees('"[', after_gap=True)):
            found = yield from self._any_calls(self._inline_forms)
            if found is None:
                yield from Brackets().copy(cursor, self._write)
        while stop := (yield from cursor.copy_until(self._stops, self._write)):
            if (yield from cursor.skip(*self._dialect.headers.next)):
                self._content.framing()
                return True
            if (yield from self._any_calls(self._inline_forms)) is not None:
                continue
            if stop == "{":
                yield from Brackets().copy(cursor, self._write)
            else:
                cursor.position += 1
                self._write()
        return False

    def _any_calls(self, forms: Sequence[Form]) -> Reading[bool | None]:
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
            follows = form.open if form.section_open else ""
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
                yield from brackets.copy(cursor, self._write)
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
        if form.separator.strip() and form.section_close:
            for framing in (form.separator, form.section_close):
                if (yield from cursor.framing_end(framing, or_cut_off=True)) is not None:
                    return
            raise BrokenCallError
