"""The grammar of keyword arguments, and of values in Python's or a similar notation."""

import json
from collections.abc import Mapping
from typing import Any

from router.formats.parser import JSON, PYTHON, LiteralCall, Notation
from router.formats.parser.values import BARE_KEY
from router.grammar.arguments import (
    FREE_KEY,
    MAX_PARTS,
    SIMPLE_ARRAY,
    SIMPLE_OBJECT,
    argument_shapes,
    declared_keys,
    json_rule,
    members_of,
)
from router.grammar.lark import (
    PYTHON_STRING,
    Grammar,
    Lexeme,
    UnenforceableError,
    all_of,
    containing,
    literal,
    one_of,
    quoted,
    regex,
)
from router.grammar.shapes import Shape, raw_string, shapes


def literal_arguments(grammar: Grammar, body: LiteralCall, schema: Any, root: Any) -> str:
    """From just inside the opening bracket."""
    literals = Literals(grammar, body.notation, root)
    objects = [
        literals.members(shape.schema, body.assign, bare_keys=True)
        for shape in argument_shapes(schema, root)
    ]
    return f"{grammar.rule(*objects)} {grammar.join(literal(body.close))}"


class Literals:
    """Values in Python's or Gemma's notation. What has no simple form is JSON, as both allow."""

    def __init__(self, grammar: Grammar, notation: Notation, root: Any) -> None:
        self._grammar = grammar
        self._notation = notation
        self._root = root
        self._comma = grammar.join(regex(", ?" if notation.space else ","))
        self._rules: dict[str, str] = {}
        self._parts = 0

    def members(self, schema: Mapping[str, Any], assign: str, *, bare_keys: bool) -> str:
        def spelled(key: str) -> Lexeme:
            is_bare = bare_keys and key and key == key.strip() and BARE_KEY.fullmatch(key)
            ways = [json.dumps(key, ensure_ascii=False), *[repr(key)] * (self._notation == PYTHON)]
            return literal(key) if is_bare else one_of(map(literal, ways))

        def member(key: str | None, value_schema: Any) -> str:
            if key is None:
                quotes = "\"'" if self._notation == PYTHON else '"'
                in_quotes = "|".join(rf"{q}[^\"'\\\x00-\x1f]{{0,64}}{q}" for q in quotes)
                free = regex(FREE_KEY if bare_keys else in_quotes)
                name = all_of(free, but=map(spelled, declared_keys(schema)))
            else:
                name = spelled(key)
            value = self.value(value_schema)
            return value and self._grammar.join(name, literal(assign), value)

        items, free = members_of(schema, member)
        keys = sorted(items, key=str.lower) if self._notation.sorted_keys else list(items)
        return self._with_commas([items[key] for key in keys], free)

    def _with_commas(self, items: list[tuple[str, bool]], free: str) -> str:
        rule, comma = self._grammar.rule, self._comma
        # Built from the end: what may come if nothing came before, and what may follow a member.
        later = f"({comma} {free})*" if free else ""
        first = f"({free} {later})?" if free else ""
        for item, required in reversed(items):
            self._count_part()
            first = rule(f"{item} {later}", *([] if required else [first]))
            later = rule(f"({comma} {item}){'' if required else '?'} {later}")
        return first

    def _count_part(self) -> None:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise UnenforceableError(f"it is too large (over {MAX_PARTS} keys and kinds of value)")

    def value(self, schema: Any) -> str:
        """Empty if no value fits."""
        if (key := json.dumps(schema)) not in self._rules:
            self._count_part()
            found = shapes(schema, self._root)
            self._rules[key] = name = self._grammar.reserve() if found else ""
            if found:
                self._grammar.define(name, " | ".join(map(self._shape, found)))
        return self._rules[key]

    def _shape(self, shape: Shape) -> str:
        grammar, notation, schema = self._grammar, self._notation, shape.schema
        match shape.kind:
            case "enum":
                return grammar.rule(*map(self._constant, schema["enum"]))
            case "boolean":
                return grammar.rule(self._constant(True), self._constant(False))
            case "null":
                return self._constant(None)
            case "string" if notation.raw_quote and (text := raw_string(schema)):
                return self._raw(all_of(text, but=[containing(quoted(notation.raw_quote))]))
            case "string" if notation == PYTHON and len(schema) == 1:
                return grammar.join(PYTHON_STRING)
            case "object" if schema.keys() <= SIMPLE_OBJECT:
                members = self.members(schema, f":{notation.space}", bare_keys=notation.bare_keys)
                return f'"{{" {members} "}}"'
            case "array" if schema.keys() <= SIMPLE_ARRAY and _has_uniform_items(schema):
                if item := self.value(schema.get("items", True)):
                    least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
                    count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
                    return (
                        f'"[" ({item} ({self._comma} {item}){{{count}}}){"" if least else "?"} "]"'
                    )
        return json_rule(grammar, schema, self._root)

    def _constant(self, value: Any) -> str:
        quote = self._notation.raw_quote
        if quote and isinstance(value, str) and quote not in value:
            return self._raw(literal(value))
        # Templates write what is nested with `tojson` as often as in their own notation.
        text = json.dumps(value, ensure_ascii=False)
        native = dict(zip(JSON.constants, self._notation.constants, strict=True))
        own = repr(value) if self._notation == PYTHON else native.get(text, text)
        return self._grammar.join(one_of(map(literal, dict.fromkeys([own, text]))))

    def _raw(self, text: Lexeme) -> str:
        quote = self._grammar.framing(self._notation.raw_quote)
        return self._grammar.join(*quote, text, *quote)


def _has_uniform_items(schema: Mapping[str, Any]) -> bool:
    return not isinstance(schema.get("items"), list) and schema.get("maxItems", 2) > 1
