"""The parser: a model's output goes in, in chunks of any size, and events come out."""

from collections.abc import Sequence

from router.formats.events import Call, Content, Parsed, Reasoning
from router.formats.parser.brackets import Brackets
from router.formats.parser.cursor import SPACE, Cursor, Reading, words
from router.formats.parser.dialect import Dialect
from router.formats.parser.output import Calls, Channel, merged
from router.formats.parser.reasoning import ReasoningReader
from router.formats.parser.sections import Candidates, Sections
from router.types.conversation import Tool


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
        self._tools = tools
        inline_forms = [form for form in self._forms if not form.leading]
        self._marked_forms = [form for form in inline_forms if form.marked]
        self._final_forms = [form for form in inline_forms if not form.marked]
        for tags in dialect.thinking:
            begun = begun.rpartition(tags.close)[2]
        self._past_start = bool(begun.strip()) and not reasoning_open
        self._cut_off = False
        self._cursor = Cursor()
        self._cursor.before = begun[-1:] or "\n"
        self._events: list[Parsed] = []
        self._content = Channel(Content, self._events, hold_space=bool(tools))
        self._thoughts = Channel(Reasoning, self._events, hold_space=True)
        self._calls = Calls(self._events, dedupe=dedupe, stream=stream_arguments)
        self._sections = Sections(self._cursor, dialect, tools, self._calls, self._content)
        self._candidates = Candidates(self._cursor, dialect, tools)
        triggers = [trigger for form in inline_forms for trigger in form.triggers]
        ends = tuple(framing.strip() for framing in dialect.headers.next)
        self._like_message_ends = [trigger for trigger in triggers if trigger.startswith(ends)]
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

    def finish(self, *, cut_off: bool = False) -> list[Parsed]:
        """Say that the output has ended, and get all that was held back.

        `cut_off` says that a limit ended it, and not the model.
        """
        self._cut_off = cut_off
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
            thoughts.feed(text)

        thoughts = ReasoningReader(self._dialect, self._tools, self._thoughts)
        self.reasoning = True
        self._thoughts.framing()
        self._content.framing()
        closer = yield from self._cursor.copy_until(closers, write)
        if last := thoughts.finish(ends_turn=not (closer or self._cut_off)):
            # The model left out the closing tag. As reasoning, its call would be an empty turn.
            self._calls.broken += last.broke
            if last.whole:
                self._send(last.calls)
            else:
                self._content.write(last.text)
        if closer:
            self._cursor.position += len(closer)
            self.reasoning = False
            if self._constrained:  # A grammar allows only this before the answer itself.
                yield from self._cursor.accept("\n\n", "\n")
                self._content.header()
        self._cursor.take()

    def _message(self) -> Reading[bool]:
        """Read a message from its header on. Return whether another follows."""
        cursor, headers = self._cursor, self._dialect.headers
        if (yield from self._next_message()):
            return True
        if headers.next and (yield from self._reasoning()):
            return True
        # An answer's header may read like a tool's name, but a bare newline proves nothing.
        framed = [header for header in headers.answer if header.strip()]
        if (yield from cursor.skip(*framed, line=True)):
            cursor.take()
            self._content.header()
        else:
            forms = self._marked_forms if self._past_start else self._forms
            self._past_start = False
            while (called := (yield from self._sections.read(forms))) is True:
                if (yield from self._next_message()):
                    return True
            if called is None:
                yield from cursor.skip(*headers.answer, line=True)
                cursor.take()
        if self._constrained:
            yield from cursor.copy_until((), self._write)
            return False
        return (yield from self._prose())

    def _next_message(self) -> Reading[bool]:
        """Read past the end of a message, unless the same words begin a call."""
        for trigger in self._like_message_ends:
            if (yield from self._cursor.framing_end(trigger)) is not None:
                return False
        return (yield from self._cursor.skip(*self._dialect.headers.next))

    def _write(self, _: str = "") -> None:
        """Whatever has been read, and not taken as framing, is content."""
        self._content.write(self._cursor.take())

    def _prose(self) -> Reading[bool]:
        """Read text and the calls in it. Return whether another message follows."""
        cursor = self._cursor
        if self._stops and (yield from cursor.sees('"[', after_gap=True)):
            found = yield from self._sections.read(self._marked_forms)
            if found is None:
                yield from Brackets().copy(cursor, self._write)
        while stop := (yield from cursor.copy_until(self._stops, self._write)):
            if (yield from self._next_message()):
                self._content.framing()
                return True
            if (yield from self._sections.read(self._marked_forms)) is not None:
                continue
            if self._final_forms and cursor.at_line_start and (yield from self._final_calls()):
                continue
            if stop == "{":
                yield from Brackets().copy(cursor, self._write)
            else:
                cursor.position += 1
                self._write()
        return False

    def _final_calls(self) -> Reading[bool]:
        """After text, unmarked calls count only if they end the turn. Return whether any opened."""
        candidate = yield from self._candidates.read(self._final_forms)
        if not candidate.text:
            return False
        space = yield from self._cursor.span(SPACE)
        self._cursor.take()
        if candidate.whole and not (yield from self._cursor.peek()) and not self._cut_off:
            self._send(candidate.calls)
        else:
            self._calls.broken += candidate.broke
            self._content.write(candidate.text + space)
        return True

    def _send(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._calls.begin(call.name)
            self._calls.write(call.arguments)
            self._calls.complete()
        self._content.framing()
