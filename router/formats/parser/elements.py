"""Reading arguments that are nested elements, where only the schema tells the types apart."""

import re
from dataclasses import dataclass, field

from router.formats.parser.cursor import BrokenCallError, Cursor, Reading, Write
from router.formats.parser.dialect import NestedTags
from router.formats.parser.schema import ArgumentTypes
from router.formats.parser.tags import typed
from router.formats.parser.values import MAX_DEPTH, escape

ELEMENT_NAME = re.compile(r'[^<>"/\n]*')
# What an element with nothing in it is, by the first of these types that its schema allows.
EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass(slots=True)
class _Container:
    close: str
    types: ArgumentTypes
    is_list: bool | None  # None until its first element shows which it is.
    may_be_list: bool = False
    keys: set[str] = field(default_factory=set)


class Elements:
    """The arguments of one call, which it writes as a JSON object."""

    def __init__(self, cursor: Cursor, body: NestedTags, write: Write) -> None:
        self._cursor = cursor
        self._body = body
        self._write = write

    def read(self, types: ArgumentTypes) -> Reading[None]:
        self._write("{")
        stack = [_Container(self._body.end, types, is_list=False)]
        while stack:
            container = stack[-1]
            if (yield from self._cursor.skip(container.close)):
                self._write("]" if stack.pop().is_list else "}")
                continue
            yield from self._cursor.expect(f"{self._body.prefix}<")
            key = yield from self._cursor.span(ELEMENT_NAME)
            if not (key and (yield from self._cursor.accept(">"))) or len(stack) > MAX_DEPTH:
                raise BrokenCallError
            self._begin(container, key)
            if inner := (yield from self._value(key, container.types)):
                stack.append(inner)

    def _begin(self, container: _Container, key: str) -> None:
        is_item = key == self._body.item
        if container.is_list is None:
            is_member = key in container.types.declared
            container.is_list = is_item and container.may_be_list and not is_member
            self._write("[" if container.is_list else "{")
        if (not is_item) if container.is_list else key in container.keys:
            raise BrokenCallError
        comma = ", " if container.keys else ""
        self._write(comma if container.is_list else f'{comma}"{escape(key)}": ')
        container.keys.add(key)

    def _value(self, key: str, schema: ArgumentTypes) -> Reading[_Container | None]:
        """Read a scalar with its closing tag, or find that elements follow."""
        cursor, prefix, types = self._cursor, self._body.prefix, schema.of(key)
        close = f"{prefix}</{key}>"
        holds_elements = not types.isdisjoint({"array", "object"})
        # A string keeps its whitespace, and in any other element that is layout.
        is_empty = cursor.accept(close) if "string" in types else cursor.skip(close)
        if (yield from is_empty):
            self._write(next((EMPTY[kind] for kind in EMPTY if kind in types), '""'))
        elif holds_elements and (yield from cursor.framing_end(f"{prefix}<")) is not None:
            return _Container(close, schema.inside(key), None, may_be_list="array" in types)
        elif types == {"string"}:
            self._write('"')
            yield from self._text(close, lambda text: self._write(escape(text)))
            self._write('"')
        else:
            pieces: list[str] = []
            yield from self._text(close, pieces.append)
            self._write(typed("".join(pieces), schema, key))
        return None

    def _text(self, close: str, write: Write) -> Reading[None]:
        # A tag with the prefix is never text, so any other than this one means that it is missing.
        stops = (close, f"{self._body.prefix}<") if self._body.prefix else (close,)
        if (yield from self._cursor.copy_until(stops, write)) != close:
            raise BrokenCallError
        self._cursor.position += len(close)
