"""What a tool's schema says about an argument's type, for dialects that write no quotes."""

from collections.abc import Mapping
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})


def type_of(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
    return "object" if isinstance(value, Mapping) else "array"


def referent(root: Any, reference: Any) -> Any:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        return Registry().resolver_with_root(Resource.opaque(root)).lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError):  # The schema is unvalidated.
        return None


class ArgumentTypes:
    """Reads a schema that nobody has validated: what it cannot follow says nothing."""

    def __init__(self, root: Any, *schemas: Any) -> None:
        """Of the members and items of `schemas`, which are parts of `root`, or else of `root`."""
        self._root = root
        objects = self._parts(*schemas or [root])
        declared: dict[str, list[Any]] = {}
        for part in objects:
            if isinstance(part.get("properties"), Mapping):
                for key, schema in part["properties"].items():
                    declared.setdefault(key, []).append(schema)
        self.declared = declared
        self._others = [part.get("additionalProperties") for part in objects]
        for part in objects if schemas else ():
            leading = part.get("prefixItems")
            self._others += [part.get("items"), *(leading if isinstance(leading, list) else ())]
        self._known: dict[str | None, frozenset[str]] = {}

    def of(self, key: str | None) -> frozenset[str]:
        """The types that an argument may have. Integers count as numbers."""
        key = key if key in self.declared else None
        if key not in self._known:
            stated = map(_stated_types, self._parts_of(key))
            self._known[key] = frozenset().union(*stated) or ALL_TYPES
        return self._known[key]

    def inside(self, key: str) -> "ArgumentTypes":
        """For what the argument contains. A key that it does not declare stands for an item."""
        return ArgumentTypes(self._root, None, *self.declared.get(key, self._others))

    def takes_fractions(self, key: str) -> bool:
        """False if the only numbers that an argument may be are integers."""
        numeric = [part for part in self._parts_of(key) if "number" in _stated_types(part)]
        return not numeric or any(_is_fractional(part) for part in numeric)

    def _parts_of(self, key: str | None) -> list[Mapping[str, Any]]:
        return self._parts(*(self._others if key is None else self.declared.get(key, self._others)))

    def _parts(self, *schemas: Any) -> list[Mapping[str, Any]]:
        """The schemas, and all that they refer to or combine."""
        found: dict[int, Mapping[str, Any]] = {}
        pending = list(schemas)
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in found:
                found[id(schema)] = schema
                pending.append(referent(self._root, schema.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    if isinstance(schema.get(keyword), list):
                        pending += schema[keyword]
        return list(found.values())


def _is_fractional(schema: Mapping[str, Any]) -> bool:
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    return "number" in names or "integer" not in names


def _stated_types(schema: Mapping[str, Any]) -> frozenset[str]:
    if "const" in schema:
        return frozenset({type_of(schema["const"])})
    if isinstance(schema.get("enum"), list):
        return frozenset(map(type_of, schema["enum"]))
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    return ALL_TYPES & {"number" if name == "integer" else str(name) for name in names}
