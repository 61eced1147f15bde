"""What a dialect is made of. The parser and the grammars both work from this data.

Framing is spelled as the model's template spells it, and a grammar forces that spelling. The
parser takes the whitespace in it as optional, and allows whitespace around markers. It may hold the
placeholders `{id}` and `{number}`, for a call's id and its position, but not at its end.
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

ID, NUMBER, TYPE = "{id}", "{number}", "{type}"
PLACEHOLDER = re.compile(r"(\{(?:id|number|type)\})")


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
    name_key: str = "name"  # If empty, the call is `{NAME: {...}}`.
    id_key: str = ""  # Of an id that the model writes too.
    id_first: bool = False  # Or else it is last.
    space: str = " "  # After each comma and colon.


@dataclass(frozen=True, slots=True)
class NamedJson:
    """`NAME`, perhaps an id, one of `between`, then the arguments as JSON."""

    between: tuple[str, ...]  # A forced call has the first.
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
    # It may hold `{type}`, for the name of the value's type.
    json_open: str = ""
    python_types: tuple[str, ...] = ()  # JSON's types that are written as Python prints them.
    quotes: tuple[str, str] = ("", "")  # Around a string that holds markup, as CDATA is.
    empty: str = ""  # More layout, in a call with no arguments.


@dataclass(frozen=True, slots=True)
class NestedTags:
    """`NAME`, then `<key>value</key>` for each argument. Lists and objects are elements too."""

    name_close: str
    end: str
    prefix: str = ""  # Before each tag.
    item: str = "item"  # The tag of a list's items.
    gap: str = ""  # Layout before each opening tag, and before the closing tag of a container.


@dataclass(frozen=True, slots=True)
class LiteralCall:
    """`NAME(key=value, ...)`, with values in a notation."""

    notation: Notation
    open: str = "("
    assign: str = "="
    close: str = ")"


Body = JsonCall | NamedJson | TaggedCall | NestedTags | LiteralCall


@dataclass(frozen=True, slots=True)
class Form:
    """One way to write calls: `section_open (open BODY close) separator ... section_close`."""

    body: Body
    open: str = ""
    close: str = ""
    section_open: str = ""
    separator: str = ""
    section_close: str = ""
    leading: bool = False  # It counts only at the start of a message.
    # Its opening is nothing that an ordinary answer would contain. If it is, the calls count after
    # text only where they start a line and end the turn.
    marked: bool = True
    # If set, the tool's name comes after `open` too, as a message's recipient, and then this.
    after_recipient: str = ""
    forced: bool = True  # Whether a required or strict call may take this form.

    @property
    def opening(self) -> str:
        return self.section_open + self.open

    @property
    def triggers(self) -> tuple[str, ...]:
        """The framing that shows where calls may start, also in the middle of a broken section."""
        starts = (PLACEHOLDER.split(text)[0].strip() for text in (self.section_open, self.open))
        is_object = isinstance(self.body, JsonCall) and not self.after_recipient
        return tuple(filter(None, starts)) or ("{" if is_object else "",)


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
    last: str = ""  # The one of `next` that ends the last message, before the end of the turn.


@dataclass(frozen=True)
class Dialect:
    name: str
    forms: tuple[Form, ...]  # Tried in order.
    ends_of_turn: tuple[str, ...]
    # A template is of this dialect if it contains every string of one of these groups. For a
    # built-in dialect, that counts only where the template writes no calls.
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
        return frozenset(self.other_markers).union(*map(MARKER.findall, self.framing))

    @cached_property
    def framing(self) -> frozenset[str]:
        parts = (*map(astuple, self.forms), *map(astuple, self.thinking), astuple(self.headers))
        return frozenset(_strings(parts))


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
