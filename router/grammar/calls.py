"""The grammar of tool calls, and of the free text that may come before them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from router.conversation import Tool
from router.formats.parser import Dialect, Form, JsonCall, LiteralCall, NamedJson, TaggedCall
from router.formats.parser.cursor import words
from router.formats.parser.dialect import MARKER
from router.grammar.arguments import literal_arguments, tagged_arguments
from router.grammar.lark import (
    ANY_TEXT,
    Grammar,
    Lexeme,
    Piece,
    UnenforceableError,
    all_of,
    containing,
    json_source,
    literal,
    quoted,
    regex,
)
from router.grammar.schemas import check_schema, standalone

# Where only a name shows that a call has opened, each tool needs its own lexeme for the text
# before it. Many of those exhaust llguidance's budget for a mask.
MAX_TOOLS_AFTER_TEXT = 16

_BARE_NAME = re.compile(r"[\w./-]+")
_GAP = r"[ \t\r\n]*"
# With any of these, a schema may need keys that its own `properties` does not list.
_OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "minProperties"}


@dataclass(frozen=True, slots=True)
class _Call:
    head: tuple[Piece, ...]  # Up to where it is certain which tool is called.
    rest: str


class CallRules:
    """The calls that a turn may make. Add the tools, then ask for a rule."""

    def __init__(self, grammar: Grammar, dialect: Dialect, *, parallel: bool) -> None:
        self._grammar = grammar
        self._dialect = dialect
        self._parallel = parallel and not dialect.one_call
        self._names: list[str] = []
        self._calls: dict[Form, list[_Call]] = {form: [] for form in dialect.forms}

    def add(self, tool: Tool) -> None:
        root = tool.parameters or {"properties": {}}
        check_schema(root)
        schema = _arguments_schema(root)
        by_body: dict[object, _Call] = {}
        for form, calls in self._calls.items():
            if form.body not in by_body:
                by_body[form.body] = self._call(form, tool.name, schema, root)
            calls.append(by_body[form.body])
        self._names.append(tool.name)

    def calls(self) -> str:
        """One or more calls, from the start of a message."""
        grammar = self._grammar
        return grammar.rule(
            *(
                grammar.join(*grammar.framing(form.opening), self._any(form), self._more(form))
                for form in self._calls
            )
        )

    def text_then_calls(self) -> str:
        """Any text in which the parser will see no call, and then perhaps calls."""
        grammar, dialect = self._grammar, self._dialect
        # Unclosed, reasoning would hide the calls after it.
        thinking = [regex(f"{_GAP}{_phrase(tags.open)}(?s:.*)") for tags in dialect.thinking]
        text = all_of(ANY_TEXT, but=[containing(*self._call_signs()), *thinking])
        options = [grammar.join(text)]
        if dialect.headers.next:
            onward = grammar.framing(dialect.headers.next[0])
            options.append(grammar.join(text, *onward, self.calls()))
        for form, calls in self._calls.items():
            if form.leading:
                continue
            before = [text] if form.marked or len(calls) <= MAX_TOOLS_AFTER_TEXT else []
            lead, more = [*before, *grammar.framing(form.opening)], self._more(form)
            if form.marked:
                options.append(grammar.join(*lead, self._any(form), more))
            else:
                options += [grammar.join(*lead, *call.head, call.rest, more) for call in calls]
        return grammar.rule(*options)

    def _call_signs(self) -> list[str]:
        """Patterns, one of which is in every call that can start in the middle of text."""
        signs = [_marker(framing) for framing in self._dialect.headers.next]
        names = "|".join(map(quoted, self._names))
        for form in self._calls:
            if form.leading:
                # The parser looks for a name past an answer's header that is only whitespace.
                if any(header.isspace() for header in self._dialect.headers.answer):
                    signs.append(rf"({names}){_GAP}\{{")
            elif form.marked:
                signs += map(_marker, form.triggers)
            elif isinstance(form.body, JsonCall):
                signs.append(rf'"name"{_GAP}:{_GAP}"(({names})"|[^"\\\n]*\\)')
            else:
                bracket = quoted(form.body.open) if isinstance(form.body, LiteralCall) else ""
                after = f"{_GAP}{bracket}" if bracket else ""
                signs.append(f"{_phrase(form.opening)}{_GAP}({names}){after}")
        return signs

    def _any(self, form: Form) -> str:
        # Unfused, the head is cut into the same lexemes as an answer in JSON that starts like it.
        join = self._grammar.join
        return self._grammar.rule(
            *(" ".join([*map(join, call.head), call.rest]) for call in self._calls[form])
        )

    def _more(self, form: Form) -> str:
        """All that follows the first call's arguments."""
        grammar = self._grammar
        # The engine allows a token that ends the turn wherever the grammar may end.
        close = "" if form.close in self._dialect.ends_of_turn else form.close
        end = grammar.join(*grammar.framing(close + form.section_close))
        if not self._parallel:
            return end
        onward = self._dialect.headers.next[:1] if form.leading else ()
        between = grammar.framing("".join([close, *onward, form.separator, form.open]))
        return f"({grammar.join(*between, self._any(form))})* {end}"

    def _call(self, form: Form, name: str, schema: Mapping[str, Any], root: Any) -> _Call:
        grammar, body = self._grammar, form.body
        if not isinstance(body, JsonCall) and not _BARE_NAME.fullmatch(name):
            raise UnenforceableError(
                "this model writes a tool's name without quotes, so it may hold only letters, "
                "digits and _ . / -"
            )
        match body:
            case JsonCall():
                arguments = grammar.rule(json_source(standalone(schema, root)))
                key = [regex(", ?"), literal(json.dumps(body.arguments_key)), regex(": ?")]
                return _Call(_json_head(name, form), grammar.join(*key, arguments, literal("}")))
            case NamedJson():
                arguments = grammar.rule(json_source(standalone(schema, root)))
                between = grammar.framing(body.between[0])
                rest = grammar.join(self._id(body), *between, arguments)
                return _Call((literal(name),), rest)
            case TaggedCall():
                head = (literal(name), *grammar.framing(body.name_close))
                return _Call(head, tagged_arguments(grammar, body, schema, root))
            case LiteralCall():
                head = (literal(name), *grammar.framing(body.open))
                return _Call(head, literal_arguments(grammar, body, schema, root))

    def _id(self, body: NamedJson) -> str:
        if not body.id_open:
            return ""
        call_id = self._grammar.join(*self._grammar.framing(body.id_open), regex(body.id_pattern))
        return call_id if body.id_required else f"({call_id})?"


def _json_head(name: str, form: Form) -> tuple[Lexeme, ...]:
    # Llama often puts a type first. Free text could not become a call once it had done so.
    typed = [] if form.marked else [regex('("type": "function", )?')]
    spelled = literal(json.dumps(name, ensure_ascii=False))
    return (literal("{"), *typed, literal('"name"'), regex(": ?"), spelled)


def _arguments_schema(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool's schema, held to objects, and to the keys it lists if it is silent on others."""
    stated = root.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise UnenforceableError(f"at #, the type is {stated!r}, but arguments are an object")
    schema = {**root, "type": "object"}
    lists_all = "properties" in root and set(root.get("required", ())) <= root["properties"].keys()
    if lists_all and not _OPEN_ENDED & root.keys():
        schema.setdefault("additionalProperties", False)
    return schema


def _phrase(framing: str) -> str:
    return _GAP.join(map(quoted, words(framing)))


def _marker(framing: str) -> str:
    """A pattern for as little of the framing as shows what it is."""
    first = words(framing)[0]
    return quoted(first) if MARKER.fullmatch(first) else _phrase(framing)
