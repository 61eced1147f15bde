"""Checking that a JSON schema can be enforced, and cutting parts out of one."""

import json
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import jsonschema

from router.formats.parser.schema import referent
from router.grammar.lark import MAX_PATTERN, MAX_SOURCE, UnenforceableError, fault, json_source

MAX_DEPTH = 40
# llguidance follows references by recursion, and a long chain overflows the process's stack. No
# chain is longer than the depths of all definitions together.
MAX_TOTAL_DEPTH = 800
# Past these, llguidance takes seconds.
_MAX_SIZES = {
    "properties": 1000,
    "required": 1000,
    "minItems": 10_000,
    "maxItems": 10_000,
    "pattern": MAX_PATTERN,
}
_MAX_PROBES = 64  # Each costs a compilation, and only improves an error message.

_MAPS = ("properties", "patternProperties")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINATIONS = ("anyOf", "oneOf", "allOf")
# Every reference is resolved here, which leaves these with nothing to do.
_LOOKUP = ("$defs", "definitions", "$id", "id", "$anchor", "x-guidance")


def _rebuilt(schema: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A copy with `change(path, child)` in place of each schema directly inside this one."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, Mapping):
            copy[keyword] = {key: change(f"{keyword}/{key}", value[key]) for key in value}
        elif keyword in (*_CHILDREN, *_COMBINATIONS) and isinstance(value, list):
            copy[keyword] = [change(f"{keyword}/{i}", child) for i, child in enumerate(value)]
        elif keyword in _CHILDREN:
            copy[keyword] = change(keyword, value)
    return copy


def standalone(schema: Any, root: Any) -> dict[str, Any]:
    """`schema`, a part of `root`, with all that it refers to under its own `$defs`."""
    return _with_references(schema, root)[0]


def _with_references(schema: Any, root: Any) -> tuple[dict[str, Any], list[str]]:
    references: list[str] = []
    # By the part itself. A pointer has many spellings, and each would be one more copy.
    numbers: dict[int, int] = {}
    depths: list[int] = []

    def definition(node: Any, path: str) -> Any:
        depths.append(1)
        result = copy(node, path, 1)
        if sum(depths) > MAX_TOTAL_DEPTH:
            raise UnenforceableError(f"its definitions have over {MAX_TOTAL_DEPTH} levels in all")
        return result

    def copy(node: Any, path: str, depth: int) -> Any:
        if not isinstance(node, Mapping):
            return node
        if depth > MAX_DEPTH:
            raise UnenforceableError(f"it nests more than {MAX_DEPTH} levels deep")
        depths[-1] = max(depths[-1], depth)
        _check_sizes(node, path)
        kept = {keyword: value for keyword, value in node.items() if keyword not in _LOOKUP}
        result = _rebuilt(kept, lambda step, child: copy(child, f"{path}/{step}", depth + 1))
        if "$ref" in node:
            reference = node["$ref"]
            target = referent(root, reference)
            if id(target) not in numbers:
                if not isinstance(target, Mapping | bool):
                    raise UnenforceableError(
                        f"at {path}, $ref {reference!r} is no pointer to a part of this schema"
                    )
                if len(references) == MAX_TOTAL_DEPTH:
                    raise UnenforceableError(f"it refers to over {MAX_TOTAL_DEPTH} definitions")
                numbers[id(target)] = len(references)
                references.append(reference)
            result["$ref"] = f"#/$defs/{numbers[id(target)]}"
        return result

    top = definition(schema if isinstance(schema, Mapping) else {"allOf": [schema]}, "#")
    # The list grows as it is read.
    definitions = [definition(referent(root, reference), reference) for reference in references]
    if definitions:
        top["$defs"] = {str(index): part for index, part in enumerate(definitions)}
    return top, references


def _check_sizes(schema: Mapping[str, Any], path: str) -> None:
    for keyword, limit in _MAX_SIZES.items():
        value = schema.get(keyword)
        size = len(value) if isinstance(value, Sized) else value
        if isinstance(size, int | float) and size > limit:
            raise UnenforceableError(f"at {path}, {keyword} is too large (over {limit})")


def check_schema(schema: Any) -> None:
    if not isinstance(schema, Mapping | bool):
        raise UnenforceableError("a schema must be a JSON object")
    if len(json.dumps(schema)) > MAX_SOURCE:
        raise UnenforceableError(f"it is too large (over {MAX_SOURCE} characters)")
    whole, references = _with_references(schema, schema)
    if reason := fault(f"start: {json_source(whole)}"):
        raise UnenforceableError(f"at {_culprit(schema, reason)}, {reason}")
    # llguidance takes a definition that must contain itself, and a model would never get out.
    ending: set[str] = set()
    pending = {f"#/$defs/{key}": value for key, value in whole.get("$defs", {}).items()}
    while found := [key for key, definition in pending.items() if _can_end(definition, ending)]:
        ending.update(found)
        pending = {key: definition for key, definition in pending.items() if key not in ending}
    if pending:
        reference = references[int(next(iter(pending)).rpartition("/")[2])]
        raise UnenforceableError(f"at {reference}, no finite value fits, as it requires itself")


def is_valid(schema: Any) -> bool:
    """Whether it is a schema at all, by some draft, and not too large to find out."""
    drafts = (jsonschema.Draft7Validator, jsonschema.Draft4Validator)
    return len(json.dumps(schema)) <= MAX_SOURCE and any(
        draft(draft.META_SCHEMA).is_valid(schema) for draft in drafts
    )


def _can_end(schema: Any, ending: set[str]) -> bool:
    """Whether some value fits that needs no definitions but those in `ending`."""
    if not isinstance(schema, Mapping):
        return True
    if "$ref" in schema and schema["$ref"] not in ending:
        return False
    needed = list(schema.get("allOf", ()))
    if schema.get("type") == "object":
        needed += [schema.get("properties", {}).get(key) for key in schema.get("required", ())]
    if schema.get("type") == "array" and (least := schema.get("minItems")):
        needed += [*schema.get("prefixItems", ()), schema.get("items")][: int(least)]
    return all(_can_end(part, ending) for part in needed) and all(
        any(_can_end(branch, ending) for branch in schema[keyword])
        for keyword in ("anyOf", "oneOf")
        if keyword in schema
    )


def _culprit(root: Any, reason: str) -> str:
    """The path of the innermost part that fails for the same reason on its own."""
    seen = {id(root)}

    def probes(path: str, schema: Any) -> Iterator[str | None]:
        """Yield once for each part tried: its path if it fails, and then go into it."""
        if not isinstance(schema, Mapping):
            return
        parts: list[tuple[str, Any]] = []
        _rebuilt(schema, lambda step, child: parts.append((f"{path}/{step}", child)))
        if "$ref" in schema:
            parts.append((schema["$ref"], referent(root, schema["$ref"])))
        for part_path, part in parts:
            if id(part) not in seen:
                seen.add(id(part))
                if fault(f"start: {json_source(standalone(part, root))}") == reason:
                    yield part_path
                    yield from probes(part_path, part)
                    return
                yield None

    return ["#", *filter(None, islice(probes("#", root), _MAX_PROBES))][-1]
