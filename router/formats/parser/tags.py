"""Reading arguments that stand between tags, where nothing is escaped and a tag may be missing."""

import re

from router.formats.parser.brackets import Brackets
from router.formats.parser.cursor import MAX_GAP, BrokenCallError, Cursor, Reading, Write, words
from router.formats.parser.dialect import MARKER, Form, TaggedCall
from router.formats.parser.schema import ArgumentTypes
from router.formats.parser.values import as_json, escape, read_raw_string

TAGGED_KEY = re.compile(r'[^<>"\n]*')
_MAX_KEY = 256  # How far to look ahead for the end of a tag inside a value.
_FRACTION = re.compile(r"-?[0-9]+[.eE]")
_STRING = frozenset({"string"})
_TYPE_BY_INITIAL = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


def has_key_tags(body: TaggedCall) -> bool:
    """Whether a key has a closing tag of its own, and so is unmistakable anywhere in a line."""
    return MARKER.search(body.value_open) is not None


def typed(text: str, schema: ArgumentTypes, key: str) -> str:
    """The JSON for a value that is written without quotes."""
    value, types = as_json(text), schema.of(key)
    if value and "string" in types:
        is_version = _FRACTION.match(value) and not schema.takes_fractions(key)  # Such as 1.10.
        if is_version or _TYPE_BY_INITIAL.get(value[0], "number") not in types - {"string"}:
            value = None
    return value or f'"{escape(text)}"'


class TaggedArguments:
    """The arguments of one call, which it writes as a JSON object."""

    def __init__(
        self, cursor: Cursor, form: Form, body: TaggedCall, types: ArgumentTypes, write: Write
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._body = body
        self._types = types
        self._write = write
        self._keys: set[str] = set()
        self._strict = False

    def read(self, *, strict: bool) -> Reading[None]:
        """With `strict`, no closing tag may be missing: a grammar has not checked what follows."""
        self._strict = strict
        cursor, body = self._cursor, self._body
        self._write("{")
        while (yield from cursor.skip(body.key_open)):
            key = yield from cursor.span(TAGGED_KEY)
            if key in self._keys:
                raise BrokenCallError
            self._write(f'{", " if self._keys else ""}"{escape(key)}": ')
            self._keys.add(key)
            if (yield from cursor.skip(body.value_open)):
                types = _STRING if body.json_open else self._types.of(key)
            else:
                yield from cursor.expect(body.json_open or body.value_open)
                types = None
            yield from self._value(key, types)
        yield from cursor.expect(body.end)
        self._write("}")

    def _value(self, key: str, types: frozenset[str] | None) -> Reading[None]:
        """`types` is None where the tag itself says that the value is JSON."""
        cursor, write = self._cursor, self._write
        yield from cursor.accept(self._body.padding)
        opening, closing = self._body.quotes
        if opening and (yield from cursor.accept(opening)):
            yield from read_raw_string(cursor, (closing + self._body.value_close,), write)
            return
        if types == _STRING:
            write('"')
            yield from self._raw_text(lambda text: write(escape(text)))
            write('"')
            return
        pieces: list[str] = []
        kind = _TYPE_BY_INITIAL.get((yield from cursor.peek()))
        if kind in ("array", "object") and (types is None or kind in types):
            # Its strings may hold the closer.
            yield from Brackets(or_python=kind in self._body.python_types).copy(
                cursor, pieces.append
            )
        yield from self._raw_text(pieces.append)
        text = "".join(pieces)
        # A word of the wrong type is the client's to refuse, as it would be in a JSON dialect.
        needs_json = types is None or ("string" not in types and kind in ("array", "object"))
        if needs_json and as_json(text) is None:
            raise BrokenCallError
        write(typed(text, self._types, key) if types else as_json(text) or "")

    def _raw_text(self, write: Write) -> Reading[None]:
        """Read past the closing tag, or up to where it is plainly missing."""
        cursor, body = self._cursor, self._body
        closers = (body.padding + body.value_close, body.value_close)
        tags = (body.key_open, words(body.end)[0])
        stops = (*closers, *(f"\n{tag}" for tag in tags), *tags)
        holds_closer = False
        while stop := (yield from cursor.copy_until(stops, write)):
            if stop in closers:
                cursor.position += len(stop)
                if (yield from self._framing_follows()):
                    return
                holds_closer = True
                write(stop)
                continue
            is_key = stop.endswith(body.key_open)
            if (yield from (self._next_argument_opens if is_key else self._call_ends)(stop)):
                # More likely the closer did end the value, and stray text followed it.
                if holds_closer or self._strict:
                    raise BrokenCallError
                return
            cursor.position += len(stop)
            write(stop)
        raise BrokenCallError

    def _framing_follows(self) -> Reading[bool]:
        """If not, the closing tag before the cursor is part of the value, as in a file of XML."""
        for tag in (self._body.key_open, self._body.end):
            if (yield from self._cursor.framing_end(tag, or_cut_off=True)) is not None:
                return True
        return False

    def _next_argument_opens(self, tag: str) -> Reading[bool]:
        """Whether a key's tag ends the value. If it may be either that or text, the call breaks."""
        cursor, body = self._cursor, self._body
        is_framing = tag.startswith("\n") or cursor.at_line_start or has_key_tags(body)
        openers = [opener for opener in (body.value_open, body.json_open) if opener]
        while True:  # Until the tags that would open a value could be whole.
            start = cursor.position + len(tag)
            text = cursor.text[start : start + _MAX_KEY]
            if cursor.ended or len(text) == _MAX_KEY or text.count(">") >= openers[0].count(">"):
                break
            yield
        ahead = Cursor(text, ended=True)
        key = yield from ahead.span(TAGGED_KEY)
        if not (yield from ahead.skip(*openers)):
            return False
        declared = key in self._types.declared
        if is_framing and declared:
            return True
        if is_framing or declared:
            raise BrokenCallError
        return False

    def _call_ends(self, tag: str) -> Reading[bool]:
        """Whether the call's closing tags come next. One alone may be text, if text follows it."""
        cursor, form = self._cursor, self._form
        closing = self._body.end + form.close
        # A grammar lets a call that still lacks a required key go on after them.
        if (yield from cursor.framing_end(closing + self._body.key_open)) is not None:
            return (yield from cursor.skip(closing))
        for following in filter(None, (form.open, form.section_close)):
            if (yield from cursor.framing_end(closing + following)) is not None:
                return True
        if (end := (yield from cursor.framing_end(closing))) is None:
            return False
        if form.close and tag.startswith("\n"):
            return True
        length = end - cursor.position
        rest = (yield from cursor.peek(length + MAX_GAP))[length:]
        return len(rest) < MAX_GAP and not rest.strip()
