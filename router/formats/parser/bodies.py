"""Reading one call's name and arguments: a method for each kind of syntax."""

import json
import re
from collections.abc import Sequence

from router.formats.parser.cursor import SPACE, BrokenCallError, Cursor, Reading, Write
from router.formats.parser.dialect import (
    JSON,
    Form,
    JsonCall,
    LiteralCall,
    NamedJson,
    NestedTags,
    TaggedCall,
)
from router.formats.parser.elements import Elements
from router.formats.parser.output import Calls
from router.formats.parser.schema import ArgumentTypes
from router.formats.parser.tags import TaggedArguments
from router.formats.parser.values import as_json, read_members, read_string, read_value
from router.types.conversation import Tool

_ID = re.compile(r"[A-Za-z0-9_-]*")
_IN_NAME = re.compile(r"[\w./-]")


class Bodies:
    def __init__(self, cursor: Cursor, tools: Sequence[Tool], calls: Calls) -> None:
        self._cursor = cursor
        self._calls = calls
        self._tools = {tool.name: tool for tool in tools}
        # One name may be the start of another.
        self._names = sorted(self._tools, key=len, reverse=True)
        self._types: dict[str, ArgumentTypes] = {}
        self._recipient: str | None = None

    def read(self, form: Form) -> Reading[None]:
        self._recipient = None
        if form.after_recipient:
            self._recipient = yield from self._name()
            yield from self._cursor.expect(form.after_recipient)
        match form.body:
            case JsonCall(name_key=""):
                yield from self._keyed_by_name()
            case JsonCall() as body:
                yield from self._json_call(body, form.marked)
            case NestedTags() as body:
                name = yield from self._name_in_tag(body.name_close)
                yield from Elements(self._cursor, body, self._calls.write).read(self._types[name])
            case NamedJson() as body:
                yield from self._named_json(body)
            case TaggedCall() as body:
                yield from self._tagged_call(form, body)
            case LiteralCall() as body:
                yield from self._literal_call(body)

    def sees_name(self) -> Reading[bool]:
        """Whether a tool's name comes next, perhaps after whitespace."""
        return (yield from self._cursor.sees(self._names, after_gap=True)) is not None

    def _name(self) -> Reading[str]:
        yield from self._cursor.span(SPACE)
        return self._checked((yield from self._cursor.accept(*self._names)))

    def _checked(self, name: str | None) -> str:
        if name is None or name not in self._tools or self._recipient not in (None, name):
            raise BrokenCallError
        return name

    def _json_string(self) -> Reading[str]:
        """A string as it was written, quotes included."""
        pieces: list[str] = []
        yield from self._cursor.span(SPACE)
        if not (yield from read_string(self._cursor, JSON, pieces.append)):
            raise BrokenCallError
        return "".join(pieces)

    def _keyed_by_name(self) -> Reading[None]:
        yield from self._cursor.expect("{")
        name = self._checked(json.loads((yield from self._json_string())))
        yield from self._cursor.expect(":")
        yield from self._json_arguments(name, None, marked=False)
        yield from self._cursor.expect("}")

    def _json_call(self, body: JsonCall, marked: bool) -> Reading[None]:
        cursor, calls = self._cursor, self._calls
        name: str | None = None
        early: list[str] = []  # Arguments that came before the name.
        has_arguments = has_id = False
        yield from cursor.expect("{")
        while True:
            key = (yield from self._json_string())[1:-1]
            yield from cursor.expect(":")
            if key == body.name_key and name is None:
                name = self._checked(json.loads((yield from self._json_string())))
            elif key in (body.arguments_key, "arguments", "parameters") and not has_arguments:
                has_arguments = True
                if name is not None:
                    yield from self._json_arguments(name, None, marked)
                else:
                    yield from self._json_arguments(None, early.append, marked)
            elif key == (body.id_key or "id"):
                has_id = True
                yield from read_value(cursor, JSON, lambda _: None)
            # Any other key may be an argument, which the call would lack.
            elif key != "type" or (yield from self._json_string()) != '"function"':
                raise BrokenCallError
            if not (yield from cursor.skip(",")):
                break
        yield from cursor.expect("}")
        if name is None or not (has_arguments or (marked and not has_id)):
            raise BrokenCallError
        if early or not has_arguments:
            calls.begin(name)
            calls.write("".join(early) or "{}")

    def _json_arguments(self, name: str | None, held: Write | None, marked: bool) -> Reading[None]:
        """Read an object. Some models write it into a string, as the OpenAI API does."""
        yield from self._cursor.span(SPACE)
        text = None
        if (yield from self._cursor.peek()) != "{":
            text = as_json(json.loads((yield from self._json_string()))) if marked else None
            if not (text and text.startswith("{") and _is_encodable(text)):
                raise BrokenCallError
        if name is not None:
            self._calls.begin(name)
        write = held or self._calls.write
        if text:
            write(text)
        else:
            yield from read_value(self._cursor, JSON, write)

    def _named_json(self, body: NamedJson) -> Reading[None]:
        name = yield from self._name()
        if body.id_open and (yield from self._cursor.skip(body.id_open)):
            yield from self._cursor.span(SPACE)
            yield from self._cursor.span(_ID)
        yield from self._cursor.expect(*body.between)
        yield from self._json_arguments(name, None, marked=False)

    def _literal_call(self, body: LiteralCall) -> Reading[None]:
        name = yield from self._name()
        yield from self._cursor.expect(body.open)
        self._calls.begin(name)
        write = self._calls.write
        yield from read_members(self._cursor, body.notation, write, body.assign, body.close)

    def _tagged_call(self, form: Form, body: TaggedCall) -> Reading[None]:
        name = yield from self._name_in_tag(body.name_close)
        arguments = TaggedArguments(self._cursor, form, body, self._types[name], self._calls.write)
        yield from arguments.read(strict=self._tools[name].strict)

    def _name_in_tag(self, close: str) -> Reading[str]:
        """Begin the call, whose values will need their schema."""
        name = yield from self._name()
        yield from self._cursor.expect(close)
        # Where nothing closes the name, only what follows shows that it was the whole name.
        if not close.strip() and _IN_NAME.match((yield from self._cursor.peek())):
            raise BrokenCallError
        if name not in self._types:
            self._types[name] = ArgumentTypes(self._tools[name].parameters)
        self._calls.begin(name)
        return name


def _is_encodable(text: str) -> bool:
    """An escape in the outer string can leave half of a surrogate pair in the inner one."""
    return not re.search("[\ud800-\udfff]", text)
