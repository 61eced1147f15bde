"""What a dialect is made of. The parser and the grammars both work from this data.

Framing is spelled as the model's template spells it, and a grammar forces that spelling. The
parser takes the whitespace in it as optional, and allows whitespace around markers.
"""

import re
import secrets
import string
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

# What a vocabulary may hold as a single token.
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass(frozen=True, slots=True)
class Notation:
    """A way to write JSON's values."""

    quotes: tuple[str, ...] = ('"',)  # Around strings with backslash escapes. Longest first.
    raw_quote: str = ""  # Around strings with no escapes.
    constants: tuple[str, str, str] = ("true", "false", "null")
    bare_keys: bool = False  # Whether keys of nested objects go without quotes.
    sorted_keys: bool = False  # Whether the model writes keys in alphabetical order.
    space: str = " "  # What the model writes after a comma.


JSON = Notation()
PYTHON = Notation(quotes=('"""', "'''", '"', "'"), constants=("True", "False", "None"))
GEMMA = Notation(raw_quote='<|"|>', bare_keys=True, sorted_keys=True, space="")


@dataclass(frozen=True, slots=True)
class JsonCall:
    """`{"name": NAME, "arguments": {...}}`"""

    arguments_key: str = "arguments"


@dataclass(frozen=True, slots=True)
class NamedJson:
    """`NAME`, perhaps an id, one of `between`, then the arguments as JSON."""

    between: tuple[str, ...]
    id_open: str = ""
    id_pattern: str = ""  # What a grammar allows as the id.
    id_required: bool = False


@dataclass(frozen=True, slots=True)
class TaggedCall:
    """`NAME`, then a pair of tags for each argument. Strings are raw, and other values JSON."""

    name_close: str
    key_open: str
    value_open: str
    value_close: str
    end: str
    padding: str = ""  # Layout on each side of a value.
    gap: str = "\n"  # Layout before each argument, and before `end`.
    # If set, this opens every value but a string. Otherwise the tool's schema tells them apart.
    json_open: str = ""


@dataclass(frozen=True, slots=True)
class LiteralCall:
    """`NAME(key=value, ...)`, with values in a notation."""

    notation: Notation
    open: str = "("
    assign: str = "="
    close: str = ")"


@dataclass(frozen=True, slots=True)
class Form:
    """One way to write calls: `section_open (open BODY close) separator ... section_close`."""

    body: JsonCall | NamedJson | TaggedCall | LiteralCall
    open: str = ""
    close: str = ""
    section_open: str = ""
    separator: str = ""
    section_close: str = ""
    leading: bool = False  # It counts only at the start of a message.
    # Its opening is nothing that an ordinary answer would contain. If it is, the calls count after
    # text only where they start a line and end the turn.
    marked: bool = True

    @property
    def opening(self) -> str:
        return self.section_open + self.open

    @property
    def triggers(self) -> tuple[str, ...]:
        """The framing that shows where calls may start, also in the middle of a broken section."""
        found = tuple(text.strip() for text in (self.section_open, self.open) if text.strip())
        return found or ("{" if isinstance(self.body, JsonCall) else "",)


@dataclass(frozen=True, slots=True)
class Thinking:
    open: str
    close: str


@dataclass(frozen=True, slots=True)
class Headers:
    """The framing of a turn that consists of messages. The first of each is the usual one."""

    answer: tuple[str, ...] = ()  # Starts a message for the user. A final newline is required.
    next: tuple[str, ...] = ()  # Ends a message and leads up to the next one's header.
    required: bool = False  # The prompt never supplies the answer's header.
    after_thinking: str = ""


@dataclass(frozen=True)
class Dialect:
    name: str
    forms: tuple[Form, ...]  # Tried in order.
    ends_of_turn: tuple[str, ...]
    # A template is of this dialect if it contains every string of one of these groups.
    signs: tuple[tuple[str, ...], ...] = ()
    thinking: tuple[Thinking, ...] = (Thinking("<think>", "</think>"),)
    headers: Headers = Headers()
    one_call: bool = False  # The template takes one call a turn, so a grammar allows no more.
    id_format: str = "call_{random}"  # May use {name}, {number} and {random}.
    id_random_length: int = 24
    aliases: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()  # Tokens in the framing that do not look like <x> or [X].

    @cached_property
    def markers(self) -> frozenset[str]:
        """Text that the parser must see even where it is a special token."""
        parts = (*map(astuple, self.forms), *map(astuple, self.thinking), astuple(self.headers))
        framing = _strings(parts)
        return frozenset(self.other_markers).union(*map(MARKER.findall, framing))


def _strings(fields: tuple[Any, ...]) -> Iterator[str]:
    for field in fields:
        if isinstance(field, str):
            yield field
        elif isinstance(field, tuple):
            yield from _strings(field)


def reasoning_is_open(dialect: Dialect, prompt: str) -> bool:
    """Whether the rendered prompt leaves the model inside its reasoning."""
    return prompt.rstrip().endswith(tuple(tags.open.strip() for tags in dialect.thinking))


def call_id(dialect: Dialect, name: str, number: int) -> str:
    """An id that the family's templates accept. `number` counts calls across the conversation."""
    alphabet = string.ascii_letters + string.digits
    random = "".join(secrets.choice(alphabet) for _ in range(dialect.id_random_length))
    return dialect.id_format.format(name=name, number=number, random=random)
