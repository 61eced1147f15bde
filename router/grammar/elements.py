"""The grammar of arguments that are nested elements."""

import json
from collections.abc import Mapping
from typing import Any

from router.formats.parser import NestedTags
from router.formats.parser.elements import ELEMENT_NAME, EMPTY
from router.formats.parser.schema import ALL_TYPES, ArgumentTypes, type_of
from router.grammar.arguments import (
    CONSTANTS,
    FREE_KEY,
    MAX_PARTS,
    SIMPLE_ARRAY,
    SIMPLE_OBJECT,
    argument_shapes,
    declared_keys,
    members_of,
    misread,
)
from router.grammar.lark import (
    Grammar,
    Lexeme,
    UnenforceableError,
    all_of,
    containing,
    json_source,
    literal,
    one_of,
    quoted,
    regex,
)
from router.grammar.loose import MAX_DEPTH, NUMBERS, Members, loose_raw_string, object_shapes
from router.grammar.relaxed import relaxed_shapes
from router.grammar.shapes import Shape, raw_string, shapes

_SIMPLE = {"array": SIMPLE_ARRAY, "object": SIMPLE_OBJECT}


class Elements:
    """Unless it is `strict`, keys come in any order, and what cannot be enforced is left out.

    No grammar can match a closing tag to a key of the model's choosing. There the parser does.
    """

    def __init__(self, grammar: Grammar, body: NestedTags, root: Any, *, strict: bool) -> None:
        self._grammar = grammar
        self._body = body
        self._root = root
        self._strict = strict
        self._rules: dict[str, str] = {}
        self._depth = 0
        self._gap = grammar.spaced(body.gap)

    def arguments(self, schema: Any) -> str:
        grammar = self._grammar
        if self._strict:
            objects = [shape.schema for shape in argument_shapes(schema, self._root)]
        else:
            objects = object_shapes(schema, self._root)
        end = grammar.join(*self._gap, *grammar.spaced(self._body.end))
        return grammar.rule(*(self._members(each, end) for each in objects))

    def _members(self, schema: Mapping[str, Any], end: str) -> str:
        if self._strict:
            declared = declared_keys(schema)
            items, free = members_of(schema, lambda key, v: self._element(key, v, declared))
            listed = [item if required else f"{item}?" for item, required in items.values()]
            return " ".join([*listed, *([f"{free}*"] if free else []), end])
        members, rest = Members.of(schema), self._grammar.reserve()
        options = [
            f"{self._element(key, value)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (key, value) in enumerate(members.declared.items())
        ]
        other = members.others is not False and self._element(
            None, members.others, members.forbidden
        )
        if not options:
            return f"{other}* {end}" if other else end
        options += [end + members.if_complete, *([f"{other} {rest}::_"] if other else [])]
        self._grammar.define(f"{rest}::_", " | ".join(options))
        return f"{rest}::0x0"

    def _element(self, key: str | None, schema: Any, taken: list[str] | None = None) -> str:
        """Empty if no value fits. With no key, it has any name but those that are taken."""
        grammar, tag = self._grammar, f"{self._body.prefix}<"
        if key is not None and not (key and ELEMENT_NAME.fullmatch(key)):
            raise UnenforceableError(f"the key {key!r} cannot be the name of an element")
        if not self._strict and (self._depth >= MAX_DEPTH or len(self._rules) >= MAX_PARTS):
            key, schema, taken = None, True, None
        if (known := json.dumps([key, schema, taken])) not in self._rules:
            if self._strict and len(self._rules) >= MAX_PARTS:
                raise UnenforceableError(f"it is too large (over {MAX_PARTS} keys)")
            found = (shapes if self._strict else relaxed_shapes)(schema, self._root)
            self._rules[known] = rule = grammar.reserve() if found else ""
            name = literal(key) if key else all_of(regex(FREE_KEY), but=map(literal, taken or ()))
            opening = grammar.join(*self._gap, *grammar.framing(tag), name, literal(">"))
            self._depth += 1
            values = [self._value(key, name, shape, schema) for shape in found]
            self._depth -= 1
            if found:
                grammar.define(rule, f"{opening} {grammar.rule(*values)}")
        return self._rules[known]

    def _value(self, key: str | None, name: Lexeme, shape: Shape, whole: Any) -> str:
        """One of an element's kinds of value, with the closing tag."""
        grammar, schema = self._grammar, shape.schema
        close = [*grammar.framing(f"{self._body.prefix}</"), name, literal(">")]
        types = ArgumentTypes(self._root, {"items": whole}).of(None)
        if shape.kind in _SIMPLE:
            self._check_container(key, shape, types)
            end = grammar.join(*self._gap, *close)
            return self._members(schema, end) if shape.kind == "object" else self._list(schema, end)
        if shape.kind == "number" and len(schema) > 1:
            return grammar.join(grammar.rule(json_source(schema)), *close)
        if shape.kind == "number":
            return grammar.join(NUMBERS[schema["type"]], *close)
        if words := schema.get("enum") or CONSTANTS.get(shape.kind):
            spelled = (word if isinstance(word, str) else json.dumps(word) for word in words)
            if self._strict and any(type_of(word) in _SIMPLE for word in words):
                raise UnenforceableError(f"at {key!r}, a list or an object cannot be a constant")
            return grammar.join(one_of(map(literal, spelled)), *close)
        text = raw_string(schema) if self._strict else loose_raw_string(schema)
        if shape.kind != "string" or text is None:
            raise UnenforceableError(
                f"at {key!r}, {', '.join(sorted(schema))} cannot be applied to an element"
            )
        tags = quoted(self._body.prefix or f"</{key or ''}")
        rivals = types - {"string", *_SIMPLE} if self._strict else frozenset()
        but = [containing(tags), *misread(rivals, (self._body.prefix + "<")[0])]
        return grammar.join(all_of(text, but=but), *close)

    def _check_container(self, key: str | None, shape: Shape, types: frozenset[str]) -> None:
        if not self._strict:
            return
        if extra := shape.schema.keys() - _SIMPLE[shape.kind]:
            raise UnenforceableError(
                f"at {key!r}, {', '.join(sorted(extra))} cannot be applied to an element"
            )
        # With nothing in it, it would read as the first of these.
        empty = next(kind for kind in EMPTY if kind in types)
        may_be_empty = not (shape.schema.get("minItems") or shape.schema.get("required"))
        if may_be_empty and empty != shape.kind and types != ALL_TYPES:
            raise UnenforceableError(f"at {key!r}, an empty {shape.kind} would read as a {empty}")

    def _list(self, schema: Mapping[str, Any], end: str) -> str:
        items = schema.get("items", True)
        is_uniform = not (isinstance(items, list) or "prefixItems" in schema)
        item = self._element(self._body.item, items if is_uniform else True)
        if not (item and self._strict):
            return f"{item}* {end}" if item else end
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        return end if most == 0 else f"{item}{{{least},{'' if most is None else int(most)}}} {end}"
