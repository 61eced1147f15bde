"""The grammar of values whose schema is not strict: it forbids nothing that the schema allows.

llguidance's own JSON takes keys in the schema's order alone. A model that began with a later key
could then no longer give an earlier one, so objects are written here, with a bit for each key.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from router.formats.parser import JSON, PYTHON, Notation
from router.formats.parser.values import BARE_KEY
from router.grammar.lark import (
    ANY_TEXT,
    PYTHON_LONG_STRING,
    PYTHON_STRING,
    Grammar,
    Lexeme,
    all_of,
    json_source,
    literal,
    one_of,
    regex,
)
from router.grammar.relaxed import relaxed_shapes
from router.grammar.shapes import Shape, raw_string

MAX_KEYS = 64  # A rule's parameter has this many bits.
# Past these a value is free. llguidance follows rules by recursion.
MAX_DEPTH = 40
MAX_VALUES = 1000
MAX_COUNT = 100  # Of the items that a list must have, or of those that it may.

_JSON_STRING = regex(r'"([^"\\\x00-\x1f]|\\(["\\/bfnrt]|u[0-9a-fA-F]{4}))*"')
NUMBERS = {
    "integer": regex(r"-?(0|[1-9]\d*)"),
    "number": regex(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?"),
}
_LETTER = r"""[^\x00-\x20"'=:,<>()\[\]{}]"""
_BARE_KEY = regex(f"{_LETTER}( ?{_LETTER}){{0,63}}")
_INDENT = r"( |\n[ \t]{0,40})?"
# Elsewhere, the patterns for raw strings allow less than their formats do.
_EXACT_FORMATS = ("date", "uuid", "ipv4")


@dataclass(frozen=True, slots=True)
class Members:
    """An object's keys."""

    declared: dict[str, Any]  # The required ones come first.
    required: int
    others: Any  # The schema of any other key's value, or False.
    forbidden: list[str]  # Keys that are not among the others.

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> "Members":
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()), others or True)
        required = {key: v for key, v in required.items() if properties.get(key) is not False}
        declared = {key: v for key, v in (required | properties).items() if v is not False}
        if len(declared) > MAX_KEYS:
            declared = dict(list(declared.items())[:MAX_KEYS])
            return cls(declared, min(len(required), MAX_KEYS), True, list(declared))
        return cls(declared, len(required), others, list(required | properties))

    @property
    def if_complete(self) -> str:
        return f" %if is_ones([0:{self.required}])" if self.required else ""


def loose_raw_string(schema: Mapping[str, Any]) -> Lexeme:
    kept = {k: v for k, v in schema.items() if k != "format" or v in _EXACT_FORMATS}
    return (len(kept) > 1 and raw_string(kept)) or ANY_TEXT


def object_shapes(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """Arguments are an object, whatever their schema says."""
    return [s.schema for s in relaxed_shapes(schema, root) if s.kind == "object"] or [{}]


class LooseValues:
    """Values in a notation. With `indented`, they may take several lines."""

    def __init__(self, grammar: Grammar, notation: Notation, root: Any, *, indented: bool) -> None:
        self._grammar = grammar
        self._notation = notation
        self._root = root
        self._indent = regex(_INDENT if indented else "")
        self._comma = grammar.join(literal(","), regex(_INDENT if indented else " ?"))
        self._rules: dict[str, str] = {}
        self._depth = 0

    def value(self, schema: Any) -> str:
        if self._depth >= MAX_DEPTH or len(self._rules) >= MAX_VALUES:
            schema = True
        return self.one_of(relaxed_shapes(schema, self._root))

    def one_of(self, shapes: Sequence[Shape]) -> str:
        key = json.dumps([shape.schema for shape in shapes])
        # What has no reference is the same for every tool.
        rules = self._rules if '"$ref"' in key else self._grammar.shared
        key = f"{self._notation}{self._indent}{key}"
        if key not in rules:
            rules[key] = self._rules[key] = name = self._grammar.reserve()
            self._depth += 1
            self._grammar.define(name, " | ".join(map(self._shape, shapes)))
            self._depth -= 1
        return rules[key]

    def members(self, schema: Mapping[str, Any], assign: str, close: str, *, bare: bool) -> str:
        """From just inside the opening bracket, through the closing one."""
        grammar, members = self._grammar, Members.of(schema)

        def member(key: Lexeme, value_schema: Any) -> str:
            between = grammar.join(literal(assign), regex(" ?"))
            return f"{grammar.join(key)} {between} {self.value(value_schema)}"

        items = [member(self._key(k, bare), v) for k, v in members.declared.items()]
        end = grammar.join(self._indent, literal(close))
        rest, comma = grammar.reserve(), self._comma
        first = [f"{item} {rest}::{1 << bit:#x}" for bit, item in enumerate(items)]
        later = [
            f"{comma} {item} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(items)
        ]
        later.append(end + members.if_complete)
        if members.others is not False:
            free = one_of([self._string(), *([_BARE_KEY] if bare else [])])
            taken = [self._key(key, bare) for key in members.forbidden]
            other = member(all_of(free, but=[one_of(taken)] if taken else []), members.others)
            if not items:  # Unlike the recursion below, a repetition has no limit.
                return f"({other} ({comma} {other})*)? {end}"
            first.append(f"{other} {rest}::0x0")
            later.append(f"{comma} {other} {rest}::_")
        if not items:
            return end
        grammar.define(f"{rest}::_", " | ".join(later))
        return grammar.rule(*first, *([] if members.required else [end]))

    def opening(self, bracket: str) -> str:
        return self._grammar.join(literal(bracket), self._indent)

    def _key(self, key: str, bare: bool) -> Lexeme:
        is_bare = bare and key and key == key.strip() and BARE_KEY.fullmatch(key)
        return one_of([self._spellings(key), *([literal(key)] if is_bare else [])])

    def _spellings(self, text: str) -> Lexeme:
        ways = [json.dumps(text, ensure_ascii=False)]
        ways.append(repr(text) if self._notation == PYTHON else json.dumps(text))
        return one_of(map(literal, dict.fromkeys(ways)))

    def _string(self) -> Lexeme:
        is_python = self._notation == PYTHON
        return one_of([PYTHON_STRING, PYTHON_LONG_STRING]) if is_python else _JSON_STRING

    def _shape(self, shape: Shape) -> str:
        grammar, notation, schema = self._grammar, self._notation, shape.schema
        match shape.kind:
            case "enum":
                return self._constants(schema["enum"])
            case "boolean":
                return self._constants([True, False])
            case "null":
                return self._constants([None])
            case "object":
                members = self.members(schema, ":", "}", bare=notation.bare_keys)
                return f"{self.opening('{')} {members}"
            case "array":
                return self._array(schema)
            case "string" if notation.raw_quote:
                return self._raw(loose_raw_string(schema))
        if len(schema) == 1:
            return grammar.join(NUMBERS.get(schema["type"]) or self._string())
        return grammar.rule(json_source(schema))

    def _array(self, schema: Mapping[str, Any]) -> str:
        grammar, comma = self._grammar, self._comma
        prefix = schema.get("prefixItems", [])
        others = schema.get("items", True) if len(prefix) <= MAX_COUNT else True
        prefix = prefix[:MAX_COUNT]
        least = min(_count(schema.get("minItems")) or 0, MAX_COUNT)
        most = _count(schema.get("maxItems"))
        if others is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most is not None and not least <= most <= MAX_COUNT:
            most = None
        # The first item has no comma, and so is written apart even if it is like the others.
        singles = (prefix or [others])[:most]
        items = ""
        if most is None or most > len(singles):
            count = f"{max(least - len(singles), 0)},{'' if most is None else most - len(singles)}"
            items = f"({comma} {self.value(others)}){{{count}}}"
        for at in reversed(range(len(singles))):
            item = grammar.rule(f"{comma if at else ''} {self.value(singles[at])} {items}")
            items = item if at < least else f"{item}?"
        return f"{self.opening('[')} {items} {grammar.join(self._indent, literal(']'))}"

    def _constants(self, values: Sequence[Any]) -> str:
        quote = self._notation.raw_quote
        native = dict(zip(JSON.constants, self._notation.constants, strict=True))
        raw, spelled, containers = [], [], set()
        for value in values:
            if isinstance(value, str) and quote and quote not in value:
                raw.append(literal(value))
            elif isinstance(value, str):
                spelled.append(self._spellings(value))
            elif isinstance(value, list | Mapping):
                containers.add("array" if isinstance(value, list) else "object")
            else:
                text = json.dumps(value)
                spelled += map(literal, dict.fromkeys([text, native.get(text, text)]))
        return self._grammar.rule(
            *([self._raw(one_of(raw))] if raw else []),
            *([self._grammar.join(one_of(spelled))] if spelled else []),
            *(self.value({"type": kind}) for kind in sorted(containers)),
        )

    def _raw(self, text: Lexeme) -> str:
        grammar = self._grammar
        quotes = grammar.spellings(self._notation.raw_quote, grammar.framing)
        ends = grammar.rule(*(grammar.until(text, *quote) for quote in quotes))
        return f"{grammar.join(*quotes[0])} {ends}"


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None
