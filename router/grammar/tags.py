"""The grammar of arguments between tags, held to their whole schema."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from router.formats.parser import PYTHON, Form, TaggedCall
from router.formats.parser.schema import ALL_TYPES, ArgumentTypes, type_of
from router.formats.parser.tags import TAGGED_KEY
from router.formats.parser.values import as_json
from router.formats.parser.writing import write_value
from router.grammar.arguments import (
    CONSTANTS,
    FREE_KEY,
    MAX_COUNTED,
    argument_shapes,
    json_rule,
    members_of,
    misread,
)
from router.grammar.lark import (
    ANY_BYTES,
    Grammar,
    Lexeme,
    UnenforceableError,
    all_of,
    containing,
    literal,
    one_of,
    phrase_pattern,
    quoted,
    regex,
    sequence,
)
from router.grammar.literals import Literals
from router.grammar.shapes import raw_string, shapes


def tagged_arguments(grammar: Grammar, form: Form, body: TaggedCall, schema: Any, root: Any) -> str:
    tags = _Tags(grammar, form, body, root)
    objects = [tags.members(shape.schema) for shape in argument_shapes(schema, root)]
    if body.empty and not schema.get("required"):
        objects.append(grammar.join(literal(body.empty)))
    return f"{grammar.rule(*objects)} {grammar.join(*grammar.framing(body.gap + body.end))}"


def _ends_raw_text(form: Form, body: TaggedCall) -> Lexeme:
    """Text with a tag at which the parser would end a value, or doubt where it ends."""
    closing = body.end + form.close
    following = [phrase_pattern(closing + tag) for tag in (form.open, form.section_close) if tag]
    following = [phrase_pattern(closing)] if form.close else following
    return containing(quoted(body.value_close), quoted(body.key_open), *following)


class _Tags:
    """Arguments between tags, where the parser knows a string from a number only by the schema."""

    def __init__(self, grammar: Grammar, form: Form, body: TaggedCall, root: Any) -> None:
        self._cut_short = grammar.lexeme(_ends_raw_text(form, body))
        self._grammar = grammar
        self._body = body
        self._root = root
        self._types = ArgumentTypes(root)
        self._close = grammar.framing(body.padding + body.value_close)
        self._python = Literals(grammar, PYTHON, root)

    def members(self, schema: Mapping[str, Any]) -> str:
        grammar, body = self._grammar, self._body

        def member(key: str | None, value_schema: Any) -> str:
            if key is None:
                name = all_of(regex(FREE_KEY), but=map(literal, self._types.declared))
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
        return json_rule(grammar, schema, self._root)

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
