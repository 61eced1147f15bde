"""A schema as a list of simple alternatives, for arguments that are not written as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from router.formats.parser.schema import referent, type_of
from router.grammar.lark import Lexeme, UnenforceableError, all_of, regex

MAX_ALTERNATIVES = 1000

KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
}
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
# `check_schema` has refused every other keyword that asserts something.
_ASSERTIONS = set().union(*KEYWORDS.values(), _APPLICATORS, ("type", "enum", "const"))
# Keywords of one group change each other's meaning if they are put side by side.
_ENTANGLED = (
    {"properties", "additionalProperties", "patternProperties"},
    {"items", "prefixItems", "additionalItems"},
)

# llguidance keeps its own patterns inside JSON strings. Whatever these match is valid.
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,29}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL}){{1,6}}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": rf"[a-z][a-z0-9+.-]*://[\w.-]*(:\d{{1,5}})?([/?]{_URI_PART})?(#{_URI_PART})?",
}


@dataclass(frozen=True, slots=True)
class Shape:
    """`kind` is a JSON type, "enum", or "other" for what only llguidance can take apart."""

    kind: str
    schema: Mapping[str, Any]


def shapes(schema: Any, root: Any) -> list[Shape]:
    """Alternatives that together allow what the schema allows."""
    found: list[Shape] = []
    pending = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not pending:
            return found
        node = pending.pop()
        if node is False:
            continue
        node = _assertions(node)
        # llguidance has passed `oneOf` only if its branches exclude each other.
        keyword, branches, rest = first_applicator(node, root)
        if not keyword:
            found += _by_type(node)
            continue
        if keyword == "allOf":
            branches = branches[:1]
            rest |= {"allOf": node[keyword][1:]} if node[keyword][1:] else {}
        combined = [_combined(rest, branch) for branch in branches or [True] if branch is not False]
        if None in combined:
            found.append(Shape("other", node))
        else:
            pending += reversed(combined)
    raise UnenforceableError(f"a value has more than {MAX_ALTERNATIVES} alternatives")


def first_applicator(node: dict[str, Any], root: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """A keyword that brings in other schemas (or ""), those schemas, and the other keywords."""
    keyword = next((keyword for keyword in _APPLICATORS if keyword in node), "")
    branches = [referent(root, node[keyword])] if keyword == "$ref" else node.get(keyword, [])
    return keyword, branches, {key: value for key, value in node.items() if key != keyword}


def _assertions(schema: Any) -> dict[str, Any]:
    return {} if schema is True else {k: v for k, v in schema.items() if k in _ASSERTIONS}


def _combined(first: dict[str, Any], branch: Any) -> dict[str, Any] | None:
    """One schema that demands both, if putting their keywords together gives it."""
    second = _assertions(branch)
    if any(first[key] != second[key] for key in first.keys() & second.keys()):
        return None
    if any(group & first.keys() and group & second.keys() for group in _ENTANGLED):
        return None
    return first | second


def _by_type(schema: dict[str, Any]) -> list[Shape]:
    stated = schema.get("type", list(KEYWORDS))
    types = stated if isinstance(stated, list) else [stated]
    if "const" in schema or "enum" in schema:
        if len(schema.keys() - {"type"}) > 1:
            return [Shape("other", schema)]
        values = [
            value
            for value in schema.get("enum", [schema.get("const")])
            if type_of(value) in types or (type(value) is int and "integer" in types)
        ]
        return [Shape("enum", {"enum": values})] if values else []
    kinds = {name: "number" if name == "integer" else name for name in types}
    return [
        Shape(kind, {"type": name} | {k: v for k, v in schema.items() if k in KEYWORDS[kind]})
        for name, kind in kinds.items()
    ]


def raw_string(schema: Mapping[str, Any]) -> Lexeme | None:
    """The strings that a schema allows, with no quotes or escapes. None for an unknown format."""
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    demands = [regex(f"(?s:.{{{least},{'' if most is None else int(most)}}})")]
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere, and llguidance's must match the whole.
        before = "" if "^" in pattern.replace("[^", "") or r"\A" in pattern else "(?s:.*)"
        after = "" if "$" in pattern or r"\z" in pattern else "(?s:.*)"
        demands.append(regex(f"{before}(?:{pattern}){after}"))
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            return None
        demands.append(regex(_FORMATS[schema["format"]]))
    return all_of(*demands)
