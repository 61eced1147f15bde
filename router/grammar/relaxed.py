"""A schema that nobody has validated, as simple alternatives that allow at least what it does.

Leaving a keyword out only ever allows more, so whatever cannot be enforced is left out.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from router.formats.parser.schema import type_of
from router.grammar.lark import MAX_PATTERN, fault, json_source
from router.grammar.shapes import KEYWORDS, Shape, first_applicator

MAX_STEPS = 500

_TYPES = (*KEYWORDS, "integer")
_SHAPED = {
    "properties": Mapping,
    "required": list,
    "enum": list,
    "prefixItems": list,
    "allOf": list,
    "anyOf": list,
    "oneOf": list,
}
_KNOWN = {"type", "const", "$ref", *_SHAPED}.union(*KEYWORDS.values())


def relaxed_shapes(schema: Any, root: Any) -> list[Shape]:
    """Never empty. A schema that nothing fits, or that is too intricate, allows any value."""
    found: list[Shape] = []
    pending = [_usable(schema)]
    for _ in range(MAX_STEPS):
        if not pending:
            break
        node = pending.pop()
        keyword, branches, rest = first_applicator(node, root)
        if not keyword:
            found += _by_type(node)
        elif len(branches) > MAX_STEPS:
            pending.append(rest)
        elif keyword == "allOf":
            # One at a time, so that each branch's own references are resolved before the next.
            later = {"allOf": branches[1:]} if branches[1:] else {}
            pending.append(_merged(rest | later, _usable(branches[0] if branches else True)))
        else:
            pending += [_merged(rest, _usable(b)) for b in reversed(branches) if b is not False]
    return found if found and not pending else _by_type({})


def _usable(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        return {}
    kept: dict[str, Any] = {
        k: v for k, v in schema.items() if k in _KNOWN and isinstance(v, _SHAPED.get(k, object))
    }
    if schema.get("nullable") is True:  # OpenAPI's way to add a type.
        return {"anyOf": [kept, {"type": "null"}]}
    if "const" in kept:
        kept["enum"] = [kept.pop("const")]
    if "required" in kept:
        kept["required"] = [key for key in kept["required"] if isinstance(key, str)]
    stated = kept.pop("type", [])
    types = stated if isinstance(stated, list) else [stated]
    if types and all(name in _TYPES for name in types):
        kept["type"] = types
    if kept.pop("patternProperties", None):  # The keys that it matches are not additional.
        kept.pop("additionalProperties", None)
    if isinstance(kept.get("items"), list):  # A tuple, as drafts before 2020 write it.
        kept["prefixItems"], kept["items"] = kept["items"], kept.get("additionalItems", True)
    return kept


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Allows all that fits both. Most keywords that both have keep one of the two values."""
    both = first | second
    shared = first.keys() & second.keys()
    if "properties" in shared:
        ours, theirs = first["properties"], second["properties"]
        twice = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs.keys()}
        both["properties"] = {**ours, **theirs, **twice}
    for keyword in shared & {"required", "allOf"}:
        both[keyword] = first[keyword] + second[keyword]
    return both


def _by_type(schema: dict[str, Any]) -> list[Shape]:
    types = schema.get("type", KEYWORDS)
    kinds = {name: "number" if name == "integer" else name for name in types}
    if "enum" in schema:
        values = [value for value in schema["enum"] if type_of(value) in kinds.values()]
        return [Shape("enum", {"enum": values})] if values else []
    found = []
    for name, kind in kinds.items():
        own = {"type": name} | {k: v for k, v in schema.items() if k in KEYWORDS[kind]}
        found.append(Shape(kind, _enforceable(own) if kind in ("string", "number") else own))
    return found


def _enforceable(scalar: dict[str, Any]) -> dict[str, Any]:
    """With as many of its keywords as llguidance takes together."""
    kept = {"type": scalar["type"]}
    for keyword, value in scalar.items():
        if keyword not in kept and len(json.dumps(value)) <= MAX_PATTERN:
            tried = kept | {keyword: value}
            kept = tried if _compiles(json_source(tried)) else kept
    return kept


@lru_cache(maxsize=512)
def _compiles(source: str) -> bool:
    return not fault(f"start: {source}")
