"""Reading values in a notation, and writing them out as JSON. Nothing is ever evaluated."""

import json
import re
import sys
import unicodedata
from dataclasses import dataclass, field

from router.formats.parser.cursor import SPACE, BrokenCallError, Cursor, Reading, Write
from router.formats.parser.dialect import JSON, PYTHON, Notation

# Whoever gets the call has to load it, and JSON readers recurse.
MAX_DEPTH = 128

BARE_KEY = re.compile(r"[^\x00-\x1f\"'=:,<>()\[\]{}]*")
_WORD = re.compile(r"[A-Za-z0-9_.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"(?:\+|(-))?([0-9]*)(?:\.([0-9]*))?([eE][+-]?[0-9]+)?")
_PLAIN = re.compile(r"[^\"'\\\x00-\x1f]*")
_HEX = re.compile(r"[0-9a-fA-F]+")
_CHARACTER_NAME = re.compile(r"[A-Za-z0-9 -]*")
_OCTAL = re.compile(r"[0-7]{1,3}")
_PYTHON_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escape(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


@dataclass(slots=True)
class _Container:
    close: str
    assign: str = ""  # Empty in a list.
    bare_keys: bool = False
    items: int = 0
    keys: set[str] = field(default_factory=set)


def read_value(cursor: Cursor, notation: Notation, write: Write) -> Reading[None]:
    container = yield from _begin_value(cursor, notation, write)
    if container:
        yield from _read_items(cursor, notation, write, container)


def read_members(
    cursor: Cursor, notation: Notation, write: Write, assign: str, close: str
) -> Reading[None]:
    """Read keyword arguments, from just inside their opening bracket, as one object."""
    write("{")
    yield from _read_items(cursor, notation, write, _Container(close, assign, bare_keys=True))


def as_json(text: str) -> str | None:
    """The JSON for text that is exactly one JSON or Python value."""
    for notation in (JSON, PYTHON):
        cursor = Cursor(text.strip(" \t\r\n"), ended=True)
        pieces: list[str] = []
        try:
            next(read_value(cursor, notation, pieces.append), None)
        except BrokenCallError:
            continue
        if cursor.position == len(cursor.text):
            return "".join(pieces)
    return None


def _read_items(
    cursor: Cursor, notation: Notation, write: Write, outermost: _Container
) -> Reading[None]:
    # With recursion, each chunk of text would have to pass through a generator per level.
    stack = [outermost]
    while stack:
        container = stack[-1]
        yield from cursor.span(SPACE)
        comma = container.items > 0 and (yield from cursor.accept(","))
        yield from cursor.span(SPACE)
        if (yield from cursor.accept(container.close)):
            is_grouping = container.close == ")" and not container.assign and container.items == 1
            if (comma and notation is JSON) or (is_grouping and not comma):
                raise BrokenCallError
            write("}" if container.assign else "]")
            stack.pop()
            continue
        if container.items:
            if not comma:
                raise BrokenCallError
            write(", ")
        container.items += 1
        if container.assign:
            yield from _read_key(cursor, notation, write, container)
        if inner := (yield from _begin_value(cursor, notation, write)):
            if len(stack) == MAX_DEPTH:
                raise BrokenCallError
            stack.append(inner)


def _read_key(
    cursor: Cursor, notation: Notation, write: Write, container: _Container
) -> Reading[None]:
    pieces: list[str] = []
    if not (yield from read_string(cursor, notation, pieces.append)):
        key = (yield from cursor.span(BARE_KEY)).strip() if container.bare_keys else ""
        if not key:
            raise BrokenCallError
        pieces.append(f'"{escape(key)}"')
    spelled = "".join(pieces)
    # Whoever loads the JSON would keep one of the two values.
    if (key := json.loads(spelled)) in container.keys:
        raise BrokenCallError
    container.keys.add(key)
    yield from cursor.expect(container.assign)
    write(f"{spelled}: ")


def _begin_value(cursor: Cursor, notation: Notation, write: Write) -> Reading[_Container | None]:
    """Read a scalar, or the bracket that opens a container."""
    yield from cursor.span(SPACE)
    first = yield from cursor.peek()
    if first == "{":
        cursor.position += 1
        write("{")
        return _Container("}", ":", notation.bare_keys)
    if first == "[" or (first == "(" and notation == PYTHON):
        cursor.position += 1
        write("[")
        return _Container("]" if first == "[" else ")")
    if not (yield from read_string(cursor, notation, write)):
        write(_scalar((yield from cursor.span(_WORD)), notation))
    return None


def _scalar(word: str, notation: Notation) -> str:
    if word in JSON.constants or _NUMBER.fullmatch(word):
        return word
    if notation is JSON:
        raise BrokenCallError
    # Gemma's template prints a missing value as Python does.
    if word in PYTHON.constants:
        return JSON.constants[PYTHON.constants.index(word)]
    match = _PYTHON_NUMBER.fullmatch(word)
    if match and (match[2] or match[3]):
        sign, whole, fraction, exponent = match.groups()
        point = "" if fraction is None else f".{fraction or 0}"
        number = f"{sign or ''}{whole or 0}{point}{exponent or ''}"
        if _NUMBER.fullmatch(number):
            return number
    raise BrokenCallError


def read_string(cursor: Cursor, notation: Notation, write: Write) -> Reading[bool]:
    """Read a string, if one comes next."""
    if notation.raw_quote and (yield from cursor.accept(notation.raw_quote)):
        yield from read_raw_string(cursor, (notation.raw_quote,), write)
        return True
    quote = yield from cursor.accept(*notation.quotes)
    if quote is None:
        return False
    is_python = notation == PYTHON
    write('"')
    while True:
        yield from cursor.copy(_PLAIN, write)
        if (yield from cursor.accept(quote)):
            write('"')
            return True
        character = yield from cursor.peek()
        # Stopping at the line's end keeps a lost quote from swallowing the calls after it.
        if not character or (character == "\n" and len(quote) == 1):
            raise BrokenCallError
        if character < " " and not is_python:
            raise BrokenCallError
        cursor.position += 1
        if character == "\\":
            write((yield from (_python_escape if is_python else _json_escape)(cursor)))
        else:
            write(escape(character))


def read_raw_string(cursor: Cursor, closers: tuple[str, ...], write: Write) -> Reading[None]:
    write('"')
    closer = yield from cursor.copy_until(closers, lambda text: write(escape(text)))
    if closer is None:
        raise BrokenCallError
    cursor.position += len(closer)
    write('"')


def _hex_digits(cursor: Cursor, count: int) -> Reading[str]:
    digits = yield from cursor.peek(count)
    if len(digits) < count or not _HEX.fullmatch(digits):
        raise BrokenCallError
    cursor.position += count
    return digits


def _json_escape(cursor: Cursor) -> Reading[str]:
    letter = yield from cursor.accept(*'"\\nturbf/')
    if letter is None:
        raise BrokenCallError
    return f"\\{letter}{(yield from _hex_digits(cursor, 4)) if letter == 'u' else ''}"


def _python_escape(cursor: Cursor) -> Reading[str]:
    if letter := (yield from cursor.accept(*_PYTHON_ESCAPES)):
        return escape(_PYTHON_ESCAPES[letter])
    if letter := (yield from cursor.accept(*_HEX_DIGITS)):
        code = int((yield from _hex_digits(cursor, _HEX_DIGITS[letter])), 16)
        if code > sys.maxunicode:
            raise BrokenCallError
        return json.dumps(chr(code))[1:-1]  # Left escaped: it may be half of a surrogate pair.
    if (yield from cursor.accept("N{")):
        name = yield from cursor.span(_CHARACTER_NAME)
        yield from cursor.expect("}")
        try:
            return escape(unicodedata.lookup(name))
        except KeyError:
            raise BrokenCallError from None
    if octal := _OCTAL.match((yield from cursor.peek(3))):
        cursor.position += octal.end()
        return escape(chr(int(octal[0], 8)))
    return "\\\\"  # Python keeps the backslash of an escape that it does not know.
