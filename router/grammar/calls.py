"""The grammar of tool calls, and of the free text that may come before them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from router.formats.parser import (
    JSON,
    Dialect,
    Form,
    JsonCall,
    LiteralCall,
    NamedJson,
    NestedTags,
    TaggedCall,
)
from router.formats.parser.cursor import words
from router.formats.parser.dialect import ID, MARKER
from router.grammar.elements import Elements
from router.grammar.lark import (
    ANY_TEXT,
    GAP,
    Grammar,
    Lexeme,
    Piece,
    UnenforceableError,
    all_of,
    containing,
    json_source,
    literal,
    one_of,
    optional,
    phrase_pattern,
    quoted,
    regex,
    sequence,
)
from router.grammar.literals import literal_arguments
from router.grammar.loose import LooseValues, object_shapes
from router.grammar.loose_tags import LooseTags
from router.grammar.schemas import check_schema, standalone
from router.grammar.shapes import Shape
from router.grammar.tags import tagged_arguments
from router.types.conversation import Tool

# Where only a name shows that a call has opened, each tool needs its own lexeme for the text
# before it. Many of those exhaust llguidance's budget for a mask.
MAX_TOOLS_AFTER_TEXT = 16

_BARE_NAME = re.compile(r"[\w./-]+")
# With any of these, a schema may need keys that its own `properties` does not list.
_OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "minProperties"}


@dataclass(frozen=True, slots=True)
class CallRule:
    head: tuple[Piece, ...]  # Up to where it is certain which tool is called.
    rest: str


class CallRules:
    """The calls that a turn may make. Add the tools, then ask for a rule."""

    def __init__(self, grammar: Grammar, dialect: Dialect, *, parallel: bool) -> None:
        self._grammar = grammar
        self._dialect = dialect
        self._parallel = parallel and not dialect.one_call
        self._names: list[str] = []
        self._calls: dict[Form, list[CallRule]] = {form: [] for form in dialect.forms}

    def add(self, tool: Tool) -> None:
        """Hold the tool to its whole schema, with keys in the schema's order."""
        root = tool.parameters or {"properties": {}}
        check_schema(root)
        schema = _arguments_schema(root)
        has_bare_name = not all(map(_is_object, self._calls))
        if has_bare_name and not _BARE_NAME.fullmatch(tool.name):
            raise UnenforceableError(
                "this model writes a tool's name without quotes, so it may hold only letters, "
                "digits and _ . / -"
            )
        self._add(tool.name, lambda form: self._arguments(form, schema, root))

    def add_loosely(self, name: str, schema: Any) -> None:
        """Hold the tool to what can be enforced of this schema, and to nothing else."""
        self._add(name, lambda form: self._loose_arguments(form, schema))

    def _add(self, name: str, arguments_in: Callable[[Form], str]) -> None:
        by_body: dict[object, str] = {}
        made = []
        for form in self._calls:
            # Tagged arguments include their form's closer.
            key = form if isinstance(form.body, TaggedCall) else form.body
            if key not in by_body:
                by_body[key] = arguments_in(form)
            made.append(self._call(form, name, by_body[key]))
        for calls, call in zip(self._calls.values(), made, strict=True):
            calls.append(call)
        self._names.append(name)

    def of(self, form: Form) -> list[CallRule]:
        return self._calls[form]

    def calls(self) -> str:
        """One or more calls, from the start of a message."""
        grammar = self._grammar
        return grammar.rule(
            *(
                grammar.join(*grammar.framing(form.opening), self.any(form), self.more(form))
                for form in self._calls
                if form.forced
            )
        )

    def text_then_calls(self) -> str:
        """Any text in which the parser will see no call, and then perhaps calls."""
        grammar, dialect = self._grammar, self._dialect
        # With no header before it, an answer starts where a leading call does.
        first = [form for form in self._calls if form.leading and not dialect.headers.answer]
        text, *objects = map(grammar.lexeme, self._texts(first))
        options = [grammar.join(all_of(text, but=[regex(GAP)]))]  # No turn is empty.
        options += map(grammar.join, objects)
        if dialect.headers.last:
            options.append(grammar.join(text, *grammar.framing(dialect.headers.last)))
        if dialect.headers.next:
            onward = grammar.framing(dialect.headers.next[0])
            options.append(grammar.join(text, *onward, self.calls()))
        for form, calls in self._calls.items():
            if not form.forced or (form.leading and form not in first):
                continue
            after_text = form.marked or len(calls) <= MAX_TOOLS_AFTER_TEXT
            before = text if after_text and not form.leading else regex(GAP)
            lead, more = [before, *grammar.framing(form.opening)], self.more(form)
            if form.marked:
                options.append(grammar.join(*lead, self.any(form), more))
            else:
                options += [grammar.join(*lead, *call.head, call.rest, more) for call in calls]
        return grammar.rule(*options)

    def _texts(self, first: list[Form]) -> list[Lexeme]:
        """Text with no call that starts like no form in `first`, then the JSON answers that do."""

        def starting(*patterns: str) -> list[Lexeme]:
            return [regex(f"{GAP}({'|'.join(patterns)})(?s:.*)")] if patterns else []

        # Unclosed, reasoning would hide the calls after it.
        starts = [phrase_pattern(tags.open) for tags in self._dialect.thinking]
        signs, objects = self._call_signs(), []
        for form in first:
            if _is_object(form):  # The name need not be its first key.
                starts.append(rf"{phrase_pattern(form.opening)}{GAP}\{{")
                but = [containing(*signs, self._unmarked_sign(form))]
                objects.append(all_of(*starting(starts[-1]), but=but))
            else:
                starts.append(self._unmarked_sign(form))
        but = [*starting(*starts), *([containing(*signs)] if signs else [])]
        return [all_of(ANY_TEXT, but=but), *objects]

    def _call_signs(self) -> list[str]:
        """Patterns, one of which is in every call that can start in the middle of text."""
        signs = [marker_pattern(framing) for framing in self._dialect.headers.next]
        for form in self._calls:
            if form.leading:
                # The parser looks for a name past an answer's header that is only whitespace.
                if any(header.isspace() for header in self._dialect.headers.answer):
                    signs.append(rf"({'|'.join(map(quoted, self._names))}){GAP}\{{")
            elif form.marked:
                signs += map(marker_pattern, form.triggers)
            else:
                signs.append(self._unmarked_sign(form))
        return signs

    def _unmarked_sign(self, form: Form) -> str:
        names = "|".join(map(quoted, self._names))
        if isinstance(form.body, JsonCall) and _is_object(form):
            key = rf'"{quoted(form.body.name_key)}"{GAP}:' if form.body.name_key else r"\{"
            return rf'{key}{GAP}"(({names})"|[^"\\\n]*\\)'
        after = GAP + quoted(form.body.open) if isinstance(form.body, LiteralCall) else ""
        return f"{phrase_pattern(form.opening)}{GAP}({names}){after}"

    def any(self, form: Form) -> str:
        """A call to one of the tools, from after the form's opening."""
        # Unfused, the head is cut into the same lexemes as an answer in JSON that starts like it.
        join = self._grammar.join
        by_start: dict[str, list[str]] = {}
        for call in self._calls[form]:
            head = [*map(join, call.head)]
            # What all tools share is written once, as the parser's work grows with the choices.
            start, own = (head[:-1], head[-1:]) if _is_object(form) else ([], head)
            by_start.setdefault(" ".join(start), []).append(" ".join([*own, call.rest]))
        rule = self._grammar.rule
        return rule(*(f"{start} {rule(*calls)}" for start, calls in by_start.items()))

    def more(self, form: Form) -> str:
        """All that follows the first call's arguments."""
        grammar = self._grammar
        # The engine allows a token that ends the turn wherever the grammar may end.
        closed = form.close in self._dialect.ends_of_turn or isinstance(form.body, TaggedCall)
        close = "" if closed else form.close
        end = grammar.join(*grammar.spaced(close + form.section_close))
        if close and form.section_close:  # Some templates leave a section of one call open.
            end = grammar.rule(end, grammar.join(*grammar.spaced(close)))
        if grammar.exact and (last := self._dialect.headers.last) and not form.section_close:
            end += f" ({grammar.join(*grammar.framing(last))})?"
        if grammar.exact:
            repeats = self._parallel
        else:  # Text may follow, and so another call is a new opening, unless they share a section.
            repeats = bool(form.section_close or form.separator.strip())
        if not repeats:
            return end
        onward = self._dialect.headers.next[:1] if form.leading else ()
        between = grammar.spaced("".join([close, *onward, form.separator, form.open]))
        return f"({grammar.join(*between, self.any(form))})* {end}"

    def _call(self, form: Form, name: str, arguments: str) -> CallRule:
        call = self._body(form, name, arguments)
        if not form.after_recipient:
            return call
        rest = " ".join([*map(self._grammar.join, call.head), call.rest])
        return CallRule((literal(name), *self._grammar.framing(form.after_recipient)), rest)

    def _body(self, form: Form, name: str, arguments: str) -> CallRule:
        grammar, body = self._grammar, form.body
        match body:
            case JsonCall():
                return self._json_call(form, body, name, arguments)
            case NamedJson():
                ways = body.between[:1] if grammar.exact else body.between
                if not form.marked:  # Only what follows a name shows that it is one.
                    head = (literal(name), *grammar.framing(ways[0]))
                    return CallRule(head, arguments)
                between = grammar.rule(*(grammar.join(*grammar.spaced(way)) for way in ways))
                return CallRule((literal(name),), grammar.join(self._id(body), between, arguments))
            case TaggedCall() | NestedTags():
                close = body.name_close if grammar.exact else body.name_close.rstrip()
                return CallRule((literal(name), *grammar.framing(close)), arguments)
            case LiteralCall():
                return CallRule((literal(name), *grammar.framing(body.open)), arguments)

    def _arguments(self, form: Form, schema: Mapping[str, Any], root: Any) -> str:
        grammar = self._grammar
        match form.body:
            case TaggedCall() as body:
                arguments = tagged_arguments(grammar, form, body, schema, root)
                return f"{arguments} {grammar.join(*grammar.framing(form.close))}"
            case NestedTags() as body:
                return Elements(grammar, body, root, strict=True).arguments(schema)
            case LiteralCall() as body:
                return literal_arguments(grammar, body, schema, root)
        return grammar.rule(json_source(standalone(schema, root)))

    def _loose_arguments(self, form: Form, schema: Any) -> str:
        grammar, body = self._grammar, form.body
        if isinstance(body, TaggedCall):
            return LooseTags(grammar, form, body, schema).arguments(schema)
        if isinstance(body, NestedTags):
            return Elements(grammar, body, schema, strict=False).arguments(schema)
        notation = body.notation if isinstance(body, LiteralCall) else JSON
        values = LooseValues(grammar, notation, schema, indented=not grammar.exact)
        shapes = object_shapes(schema, schema)
        if isinstance(body, LiteralCall):
            lists = (values.members(s, body.assign, body.close, bare=True) for s in shapes)
            return f"{values.opening('')} {grammar.rule(*lists)}"
        return values.one_of([Shape("object", {"type": "object", **shape}) for shape in shapes])

    def _json_call(self, form: Form, body: JsonCall, name: str, arguments: str) -> CallRule:
        grammar, exact = self._grammar, self._grammar.exact
        colon, spelled = regex(": ?"), literal(json.dumps(name, ensure_ascii=False))
        comma = regex(", ?") if exact else sequence(grammar.spaced(", "))
        opening, end = (
            grammar.spaced("{" if exact else "{ "),
            grammar.spaced("}" if exact else " }"),
        )
        if not body.name_key:
            return CallRule((*opening, spelled), grammar.join(colon, arguments, *end))
        # Llama often puts a type first. Free text could not become a call once it had done so.
        opening += [] if form.marked and exact else [regex('("type": "function", )?')]
        if body.id_key:
            call_id = [literal(json.dumps(body.id_key)), colon, *grammar.framing(f'"{ID}"')]
            if body.id_first:
                opening.append(optional([*call_id, comma]))
            else:
                end = [optional([comma, *call_id]), *end]
        keys = [body.arguments_key, *([] if exact else ["arguments", "parameters"])]
        key = one_of(literal(json.dumps(key)) for key in dict.fromkeys(keys))
        head = (*opening, literal(json.dumps(body.name_key)), colon, spelled)
        return CallRule(head, grammar.join(comma, key, colon, arguments, *end))

    def _id(self, body: NamedJson) -> str:
        if not body.id_open:
            return ""
        call_id = self._grammar.join(*self._grammar.framing(body.id_open), regex(body.id_pattern))
        return call_id if body.id_required else f"({call_id})?"


def _is_object(form: Form) -> bool:
    """Whether a call is one JSON object and nothing else."""
    return isinstance(form.body, JsonCall) and not form.after_recipient


def _arguments_schema(root: Mapping[str, Any]) -> Mapping[str, Any]:
    stated = root.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise UnenforceableError(f"at #, the type is {stated!r}, but arguments are an object")
    return {**closed(root), "type": "object"}


def closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Held to the keys that it lists, if it is silent on others."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, Mapping) and isinstance(required, list)):
        return schema
    if _OPEN_ENDED & schema.keys() or any(key not in properties for key in map(str, required)):
        return schema
    return {**schema, "additionalProperties": schema.get("additionalProperties", False)}


def marker_of(framing: str) -> str:
    """The marker with which the framing starts, if it starts with one."""
    first = words(framing)[0]
    return first if MARKER.fullmatch(first) else ""


def marker_pattern(framing: str) -> str:
    """A pattern for as little of the framing as shows what it is."""
    return quoted(marker_of(framing)) or phrase_pattern(framing)
