"""The grammar of tagged arguments whose schema is not strict."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

from router.formats.parser import JSON, PYTHON, Form, TaggedCall
from router.formats.parser.tags import TAGGED_KEY, has_key_tags
from router.grammar.arguments import CONSTANTS, MAX_COUNTED
from router.grammar.lark import (
    ANY_TEXT,
    Grammar,
    Lexeme,
    Piece,
    all_of,
    containing,
    literal,
    one_of,
    quoted,
    regex,
)
from router.grammar.loose import LooseValues, Members, loose_raw_string, object_shapes
from router.grammar.relaxed import relaxed_shapes
from router.grammar.shapes import Shape

_FREE_KEY = regex(r'[^<>"\n]{1,64}')
_NO_TAG = regex(r"[^<\n]|\n[^<]")


class LooseTags:
    """Arguments in any order, through the tags that close their call.

    A model that leaves out a value's closing tag goes on to the next tag, as the parser expects.
    A mask would not bring the closing tag back: it would misspell the next one, into the value.
    """

    def __init__(self, grammar: Grammar, form: Form, body: TaggedCall, root: Any) -> None:
        self._grammar = grammar
        self._body = body
        self._root = root
        notation = PYTHON if {"array", "object"} & set(body.python_types) else JSON
        self._values = LooseValues(grammar, notation, root, indented=True)
        self._closing = body.end + form.close

    def arguments(self, schema: Any) -> str:
        return self._grammar.rule(*map(self._members, object_shapes(schema, self._root)))

    def _members(self, schema: Mapping[str, Any]) -> str:
        grammar, body = self._grammar, self._body
        listed = schema.get("properties", {})
        members = Members.of(
            {
                **schema,
                "properties": {k: v for k, v in listed.items() if TAGGED_KEY.fullmatch(k)},
                "required": list(filter(TAGGED_KEY.fullmatch, schema.get("required", ()))),
            }
        )
        gap = body.gap or body.name_close[len(body.name_close.rstrip()) :]
        key_open = grammar.join(*grammar.spaced(gap + body.key_open))
        end = grammar.join(*grammar.spaced(body.empty + gap + self._closing))
        # What follows a closed value, and what follows a key's opening tag.
        rest, keyed = grammar.reserve(), grammar.reserve()
        count = len(members.declared)
        after_value = [end + members.if_complete]
        if count:
            grammar.define(f"{keyed}::_", self._declared(members, key_open, rest, keyed))
            after_value.append(f"{key_open} {keyed}::_ %if bit_count_lt(_, {count})")
        if members.others is not False:
            taken = [one_of(map(literal, members.forbidden))] if members.forbidden else []
            other = f"{key_open} {grammar.join(all_of(_FREE_KEY, but=taken))}"
            other += f" {self._value(members.others)[0]}"
            if not count:
                return f"({other})* {end}"
            after_value.append(f"{other} {rest}::_")
        if not count:
            return end
        grammar.define(f"{rest}::_", " | ".join(after_value))
        return f"{rest}::0x0"

    def _declared(self, members: Members, key_open: str, rest: str, keyed: str) -> str:
        """A listed key that has not been given yet, its value, and all that follows."""
        grammar, count = self._grammar, len(members.declared)
        after_key = []
        for bit, (key, value_schema) in enumerate(members.declared.items()):
            closed, open_to_key, open_to_end = self._value(value_schema)
            name, unset = grammar.join(literal(key)), f"bit_clear({bit})"
            after_key.append(f"{name} {closed} {rest}::set_bit({bit}) %if {unset}")
            if count > 1:
                more = f"and({unset}, bit_count_lt(_, {count - 1}))"
                after_key.append(f"{name} {open_to_key} {keyed}::set_bit({bit}) %if {more}")
            spans = ((0, min(bit, members.required)), (bit + 1, members.required))
            given = [f"is_ones([{low}:{high}])" for low, high in spans if low < high]
            complete = reduce("and({}, {})".format, given, "true")
            after_key.append(f"{name} {open_to_end} %if and({unset}, {complete})")
            if given:  # The closing tags then end only the value, and the required keys follow.
                onward = f"{open_to_end} {key_open} {keyed}::set_bit({bit})"
                after_key.append(f"{name} {onward} %if and({unset}, not({complete}))")
        return " | ".join(after_key)

    def _value(self, schema: Any) -> tuple[str, ...]:
        """From after the key, through its closing tag, the next key's tag, or the call's end."""
        grammar, body = self._grammar, self._body
        text, others = self._texts_and_others(relaxed_shapes(schema, self._root))
        value = self._values.one_of(others) if others else ""
        padding = [regex(f"({quoted(body.padding)})?")] if body.padding else []
        text_open = grammar.join(*grammar.spaced(body.value_open), *padding)
        value_open = grammar.join(*grammar.spaced(body.json_open or body.value_open), *padding)
        rules = []
        newline = regex(r"\n?" if has_key_tags(body) else r"\n")
        endings: tuple[tuple[list[Lexeme], str], ...] = (
            (padding, body.value_close),
            ([newline], body.key_open),
            ([], f"\n{self._closing}"),
        )
        for lead, ending in endings:
            ways = []
            spellings = grammar.spellings(ending, grammar.framing)
            if text == ANY_TEXT and ending == body.value_close:
                ways.append(f"{text_open} {self._holding_closers(spellings)}")
            for way in spellings:
                ways += [f"{text_open} {grammar.until(text, *lead, *way)}"] if text else []
                ways += [f"{value_open} {value} {grammar.join(*lead, *way)}"] if value else []
            rules.append(grammar.rule(*ways))
        return tuple(rules)

    def _holding_closers(self, spellings: list[list[Piece]]) -> str:
        """XML with an element named as the value's tag. Its closing tag need not end the value."""
        grammar = self._grammar
        element = quoted(self._body.value_close.replace("/", "").removesuffix(">"))
        first = grammar.until(containing(f"{element}[ >]"), *spellings[-1])
        more = [grammar.until(_NO_TAG, ANY_TEXT, *way) for way in spellings]
        return f"{first} {more[-1]}* {grammar.rule(*more)}"

    def _text(self, schema: Mapping[str, Any]) -> Lexeme:
        if not (schema.get("minLength") or "pattern" in schema):
            return loose_raw_string(schema)
        # A value that does not fit yet must not take in its closing tag.
        kept = {k: v for k, v in schema.items() if k != "maxLength" or v <= MAX_COUNTED}
        return all_of(loose_raw_string(kept), but=[containing(quoted(self._body.value_close))])

    def _texts_and_others(self, shapes: list[Shape]) -> tuple[Lexeme | None, list[Shape]]:
        """What may be written raw, and the values that are written as JSON."""
        body = self._body
        words = [word for shape in shapes if shape.kind == "enum" for word in shape.schema["enum"]]
        texts = [self._text(shape.schema) for shape in shapes if shape.kind == "string"]
        others = [shape for shape in shapes if shape.kind not in ("string", "enum")]
        constants = [word for word in words if not isinstance(word, str)]
        if body.json_open:
            others += [Shape("enum", {"enum": constants})] if constants else []
        else:
            constants += [value for shape in others for value in CONSTANTS.get(shape.kind, ())]
            others = [shape for shape in others if shape.kind not in CONSTANTS]
            # No tag tells them apart, and the lexer would stay with a string that starts alike.
            if texts and others:
                return ANY_TEXT, []
            # Templates print constants as Python does.
            words += [spell(value) for value in constants for spell in (json.dumps, repr)]
        if ANY_TEXT in texts:
            return ANY_TEXT, others
        texts += [literal(word) for word in words if isinstance(word, str)]
        return one_of(texts) if texts else None, others
