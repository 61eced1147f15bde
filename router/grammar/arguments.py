"""The grammar of a tool's arguments, where a dialect does not write them as one JSON object."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from router.formats.parser import JSON, PYTHON, Form, LiteralCall, Notation, TaggedCall
from router.formats.parser.schema import ALL_TYPES, ArgumentTypes, type_of
from router.formats.parser.tags import TAGGED_KEY
from router.formats.parser.values import BARE_KEY, as_json
from router.formats.parser.writing import write_value
from router.grammar.lark import (
    ANY_BYTES,
    PYTHON_STRING,
    Grammar,
    Lexeme,
    UnenforceableError,
    all_of,
    containing,
    json_source,
    literal,
    one_of,
    phrase_pattern,
    quoted,
    regex,
    sequence,
)
from router.grammar.schemas import standalone
from router.grammar.shapes import Shape, raw_string, shapes

# Each key and each kind of value adds to a chain of rules, which llguidance follows by recursion.
MAX_PARTS = 500
# With a longer `maxLength`, to keep tags out of a string too is more work than llguidance allows.
MAX_COUNTED = 32

CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}

_SIMPLE_OBJECT = {"type", "properties", "required", "additionalProperties"}
_SIMPLE_ARRAY = {"type", "items", "minItems", "maxItems"}
_FREE_KEY = r"[A-Za-z_][\w-]{0,63}"

# Raw text that the parser would read as a value of another type, if the schema allows that type.
_SCALAR_TEXT = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "number": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
}
_CONTAINER_START = {"array": r"[\[(]", "object": r"\{"}

# Gives the grammar of one member from its key (None for a key of the model's choosing) and schema.
_Member = Callable[[str | None, Any], str]


def _ends_raw_text(form: Form, body: TaggedCall) -> Lexeme:
    """Text with a tag at which the parser would end a value, or doubt where it ends."""
    closing = body.end + form.close
    following = [phrase_pattern(closing + tag) for tag in (form.open, form.section_close) if tag]
    following = [phrase_pattern(closing)] if form.close else following
    return containing(quoted(body.value_close), quoted(body.key_open), *following)


def tagged_arguments(grammar: Grammar, form: Form, body: TaggedCall, schema: Any, root: Any) -> str:
    tags = _Tags(grammar, form, body, root)
    objects = [tags.members(shape.schema) for shape in argument_shapes(schema, root)]
    if body.empty and not schema.get("required"):
        objects.append(grammar.join(literal(body.empty)))
    return f"{grammar.rule(*objects)} {grammar.join(*grammar.framing(body.gap + body.end))}"


def literal_arguments(grammar: Grammar, body: LiteralCall, schema: Any, root: Any) -> str:
    """From just inside the opening bracket."""
    literals = _Literals(grammar, body.notation, root)
    objects = [
        literals.members(shape.schema, body.assign, bare_keys=True)
        for shape in argument_shapes(schema, root)
    ]
    return f"{grammar.rule(*objects)} {grammar.join(literal(body.close))}"


def argument_shapes(schema: Any, root: Any) -> list[Shape]:
    found = shapes(schema, root)
    for shape in found:
        if extra := shape.schema.keys() - _SIMPLE_OBJECT:
            raise UnenforceableError(
                f"at #, {', '.join(sorted(extra))} cannot be applied to the arguments as a whole, "
                "since this model writes them one by one"
            )
    return found


def members_of(
    schema: Mapping[str, Any], member: _Member
) -> tuple[dict[str, tuple[str, bool]], str]:
    """Each declared key's grammar and whether it is required, and that of other keys, if any."""
    others = schema.get("additionalProperties", "properties" not in schema)
    required = dict.fromkeys(schema.get("required", ()))
    declared = dict(schema.get("properties", {}))
    for key in required:
        declared.setdefault(key, schema.get("additionalProperties", True))
    items = {}
    for key, value_schema in declared.items():
        if item := member(key, value_schema):
            items[key] = (item, key in required)
        elif key in required:
            raise UnenforceableError(f"no value of {key!r} can be written by this model")
    return items, "" if others is False else member(None, others)


def _declared(schema: Mapping[str, Any]) -> list[str]:
    return [*schema.get("properties", ()), *schema.get("required", ())]


def _json(grammar: Grammar, schema: Any, root: Any) -> str:
    return grammar.rule(json_source(standalone(schema, root)))


class _Literals:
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
                free = regex(_FREE_KEY if bare_keys else in_quotes)
                name = all_of(free, but=map(spelled, _declared(schema)))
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
            case "object" if schema.keys() <= _SIMPLE_OBJECT:
                members = self.members(schema, f":{notation.space}", bare_keys=notation.bare_keys)
                return f'"{{" {members} "}}"'
            case "array" if schema.keys() <= _SIMPLE_ARRAY and _has_uniform_items(schema):
                if item := self.value(schema.get("items", True)):
                    least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
                    count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
                    return (
                        f'"[" ({item} ({self._comma} {item}){{{count}}}){"" if least else "?"} "]"'
                    )
        return _json(grammar, schema, self._root)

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


class _Tags:
    """Arguments between tags, where the parser knows a string from a number only by the schema."""

    def __init__(self, grammar: Grammar, form: Form, body: TaggedCall, root: Any) -> None:
        self._cut_short = grammar.lexeme(_ends_raw_text(form, body))
        self._grammar = grammar
        self._body = body
        self._root = root
        self._types = ArgumentTypes(root)
        self._close = grammar.framing(body.padding + body.value_close)
        self._python = _Literals(grammar, PYTHON, root)

    def members(self, schema: Mapping[str, Any]) -> str:
        grammar, body = self._grammar, self._body

        def member(key: str | None, value_schema: Any) -> str:
            if key is None:
                name = all_of(regex(_FREE_KEY), but=map(literal, self._types.declared))
            elif TAGGED_KEY.fullmatch(key):
                name = literal(key)
            else:
                raise UnenforceableError(f"the key {key!r} cannot stand in this model's tags")
            types = ALL_TYPES if body.json_open else self._types.of(key)
            strings, others = self._values(key, value_schema, types)
            head = [*grammar.framing(body.gap + body.key_open), name]
            options = [
                grammar.join(*head, *grammar.framing(opener + body.padding), grammar.rule(*values))
                for opener, values in (
                    (body.value_open, strings),
                    (body.json_open or body.value_open, others),
                )
                if values
            ]
            return grammar.rule(*options) if options else ""

        items, free = members_of(schema, member)
        sequence = [item if required else f"{item}?" for item, required in items.values()]
        return " ".join([*sequence, f"{free}*"] if free else sequence)

    def _values(
        self, key: str | None, schema: Any, types: frozenset[str]
    ) -> tuple[list[str], list[str]]:
        """The ways to write a string, and those to write anything else, with the closing tag."""
        # The types for which the parser might take a string.
        rivals = frozenset() if self._body.json_open else types - {"string"}
        strings: list[Lexeme] = []
        bounded: list[str] = []
        others: list[Any] = []
        found = shapes(schema, self._root)
        or_null = any(shape.kind == "null" for shape in found)
        for shape in found:
            if shape.kind == "enum":
                values = shape.schema["enum"]
                strings += [self._word(key, v, rivals) for v in values if isinstance(v, str)]
                if rest := [v for v in values if type_of(v) in types - {"string"}]:
                    others.append({"enum": rest})
            elif shape.kind == "string" and (text := raw_string(shape.schema)):
                if "string" in types and self._is_long_count(shape.schema):
                    bounded.append(self._bounded(shape.schema, text, rivals, or_null=or_null))
                elif "string" in types:
                    strings.append(all_of(text, but=[self._cut_short, *self._misread(rivals)]))
            elif shape.kind in ("string", "other"):
                if "string" in types and not self._body.json_open:
                    raise UnenforceableError(
                        f"at {key!r}, this use of {', '.join(sorted(shape.schema))} cannot be "
                        "applied to a string that this model writes without quotes"
                    )
                others.append(shape.schema)
            elif shape.kind in types:
                others.append(shape.schema)
        join = self._grammar.join
        return (
            [*(self._closed(one_of(strings)) if strings else []), *bounded],
            [join(self._literal(other), *self._close) for other in others],
        )

    def _literal(self, schema: Any) -> str:
        """A value that is no string, as the template prints it."""
        grammar, python_types = self._grammar, self._body.python_types
        words = CONSTANTS.get(str(schema.get("type")))
        words = schema["enum"] if schema.keys() == {"enum"} else words
        if words and any(type_of(word) in python_types for word in words):
            return grammar.join(one_of(literal(write_value(self._body, word)) for word in words))
        if schema.get("type") in python_types:
            with suppress(UnenforceableError):  # JSON takes a larger schema.
                return self._python.value(schema)
        return _json(grammar, schema, self._root)

    def _closed(self, text: Lexeme) -> list[str]:
        grammar, body = self._grammar, self._body
        ways = [grammar.join(text, *self._close)]
        if body.padding:
            # A model that left out the padding could otherwise not end the value, and would run on.
            unpadded = all_of(text, but=[regex(f"(?s:.*){quoted(body.padding)}")])
            ways.append(grammar.join(unpadded, *grammar.framing(body.value_close)))
        return ways

    def _is_long_count(self, schema: Mapping[str, Any]) -> bool:
        is_spelled = all(isinstance(piece, Lexeme) for piece in self._close)
        return is_spelled and schema.get("maxLength", 0) > MAX_COUNTED

    def _bounded(
        self, schema: Mapping[str, Any], text: Lexeme, rivals: frozenset[str], *, or_null: bool
    ) -> str:
        """A string that ends at its first closing tag, with no rule against tags inside it."""
        body = self._body
        if "pattern" in schema or "format" in schema:
            but = [containing(quoted(body.value_close)), *self._misread(rivals)]
            return self._grammar.rule(*self._closed(all_of(text, but=but)))
        close = (f"({quoted(body.padding)})?" if body.padding else "") + quoted(body.value_close)
        # To tell null from a string is also too much work, and needless where both are valid.
        but = self._misread(rivals - {"null"} if or_null else rivals)
        if least := int(schema.get("minLength", 0)):
            but.append(sequence([regex(f"(?s:.{{0,{least - 1}}}){close}"), ANY_BYTES]))
        ways = [all_of(sequence([text, regex(close)]), but=but)]
        ways += [regex(f"null{close}")] if or_null and "null" in rivals else []
        return self._grammar.until(one_of(ways))

    def _word(self, key: str | None, text: str, rivals: frozenset[str]) -> Lexeme:
        value = as_json(text)
        tags = (self._body.value_close, self._body.key_open)
        if any(tag in text for tag in tags) or (value and type_of(json.loads(value)) in rivals):
            raise UnenforceableError(f"at {key!r}, this model has no way to write {text[:80]!r}")
        return literal(text)

    def _misread(self, rivals: frozenset[str]) -> list[Lexeme]:
        body = self._body
        found = misread(rivals, (body.padding + body.value_close)[0])
        opening, closing = map(quoted, body.quotes)
        if opening:  # A quote that is left open.
            found.append(all_of(regex(f"{opening}(?s:.*)"), but=[regex(f"(?s:.*){closing}")]))
        return found


def misread(rivals: frozenset[str], closer_start: str) -> list[Lexeme]:
    """Strings that the parser would take for a value of one of these other types."""
    found = []
    # A string must also stop being possible where the tag after a scalar starts, or the lexer
    # would stay with the string.
    tag = quoted(closer_start)
    for kind in sorted(rivals):
        if kind in _SCALAR_TEXT:
            found.append(regex(rf"[ \t\r\n]*({_SCALAR_TEXT[kind]})([ \t\r\n]*|{tag}(?s:.*))"))
        else:
            found.append(regex(rf"[ \t\r\n]*{_CONTAINER_START[kind]}(?s:.*)"))
    return found
