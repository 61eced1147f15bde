"""Tools as a TypeScript namespace, which is how the Functionary models read them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from router.types.conversation import Tool

# The keywords that a type can express. The others go into the comment above it.
_IN_THE_TYPE = frozenset(
    {"type", "enum", "$ref", "anyOf", "oneOf", "items", "properties", "required", "description"}
)
_INDENT = "    "
_LABELS = {
    "default": "Default",
    "format": "Format",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "maxLength": "Maximum length",
    "minLength": "Minimum length",
}


@dataclass(frozen=True, slots=True)
class Namespace:
    full_stop: bool  # Whether a parameter's description gets one, as from Functionary v1 on.

    def write(self, tools: Sequence[Tool]) -> str:
        declarations = "".join(line for tool in tools for line in self._declarations(tool))
        return (
            "// Supported function definitions that should be called when necessary.\n"
            f"namespace functions {{\n\n{declarations}}} // namespace functions"
        )

    def _declarations(self, tool: Tool) -> Iterator[str]:
        schema = _mapping(tool.parameters)
        # Shared definitions stay named: written out in place, they may never end.
        shared = {**_mapping(schema.get("$defs")), **_mapping(schema.get("definitions"))}
        for name, definition in shared.items():
            yield f"type {name} = {self._type(definition, '', _INDENT)};\n"
        yield f"// {_one_line(tool.description or '')}\n"
        takes = schema.keys() - {"type"}
        parameter = f"_: {self._type(schema, '', '')}" if takes else ""
        yield f"type {tool.name} = ({parameter}) => any;\n\n"

    def _type(self, schema: Any, outer: str, inner: str) -> str:
        schema = _mapping(schema)
        if "$ref" in schema:
            return str(schema["$ref"]).rpartition("/")[2]
        if "enum" in schema:
            return " | ".join(_json(value) for value in _list(schema["enum"]))
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(self._type(option, outer, inner) for option in _list(options))
        kinds = _list(schema.get("type", "object" if "properties" in schema else "any"))
        names = dict.fromkeys(map(str, kinds))
        return " | ".join(self._kind(name, schema, outer, inner) for name in names)

    def _kind(self, kind: str, schema: Mapping[str, Any], outer: str, inner: str) -> str:
        if kind == "array":
            item = self._type(schema.get("items"), outer, inner)
            return f"({item})[]" if " | " in item and item[0] != "{" else f"{item}[]"
        if kind == "object":
            return "{\n" + "".join(self._fields(schema, inner)) + outer + "}"
        return "number" if kind == "integer" else kind

    def _fields(self, schema: Mapping[str, Any], indent: str) -> Iterator[str]:
        required = set(map(str, _list(schema.get("required", []))))
        for name, field in _mapping(schema.get("properties")).items():
            if comment := self._comment(_mapping(field)):
                yield f"{indent}// {comment}\n"
            mark = "" if name in required else "?"
            yield f"{indent}{name}{mark}: {self._type(field, indent, indent + _INDENT)},\n"

    def _comment(self, schema: Mapping[str, Any]) -> str:
        description = str(schema.get("description") or "")
        if description and self.full_stop:
            description = description.removesuffix(".") + "."
        notes = (
            f"{_LABELS.get(key, key)}={value if key == 'format' else _json(value)}"
            + "." * (key == "default")
            for key, value in schema.items()
            if key not in _IN_THE_TYPE
        )
        return _one_line(" ".join([description, *notes]))


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())
