"""What the grammars share where a dialect does not write arguments as one JSON object."""

from collections.abc import Callable, Mapping
from typing import Any

from router.grammar.lark import (
    Grammar,
    Lexeme,
    UnenforceableError,
    json_source,
    quoted,
    regex,
)
from router.grammar.schemas import standalone
from router.grammar.shapes import Shape, shapes

# Each key and each kind of value adds to a chain of rules, which llguidance follows by recursion.
MAX_PARTS = 500
# With a longer `maxLength`, to keep tags out of a string too is more work than llguidance allows.
MAX_COUNTED = 32

CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}

SIMPLE_OBJECT = {"type", "properties", "required", "additionalProperties"}
SIMPLE_ARRAY = {"type", "items", "minItems", "maxItems"}
FREE_KEY = r"[A-Za-z_][\w-]{0,63}"

# Raw text that the parser would read as a value of another type, if the schema allows that type.
_SCALAR_TEXT = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "number": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
}
_CONTAINER_START = {"array": r"[\[(]", "object": r"\{"}

# Gives the grammar of one member from its key (None for a key of the model's choosing) and schema.
_Member = Callable[[str | None, Any], str]


def argument_shapes(schema: Any, root: Any) -> list[Shape]:
    found = shapes(schema, root)
    for shape in found:
        if extra := shape.schema.keys() - SIMPLE_OBJECT:
            raise UnenforceableError(
                f"at #, {', '.join(sorted(extra))} cannot be applied to the arguments as a whole, "
                "since this model writes them one by one"
            )
    return found


def members_of(
    schema: Mapping[str, Any], member: _Member
) -> tuple[dict[str, tuple[str, bool]], str]:
    """Each declared key's grammar and whether it is required, and that of other keys, if any."""
    others = schema.get("additionalProperties", "properties" not in schema)
    required = dict.fromkeys(schema.get("required", ()))
    declared = dict(schema.get("properties", {}))
    for key in required:
        declared.setdefault(key, schema.get("additionalProperties", True))
    items = {}
    for key, value_schema in declared.items():
        if item := member(key, value_schema):
            items[key] = (item, key in required)
        elif key in required:
            raise UnenforceableError(f"no value of {key!r} can be written by this model")
    return items, "" if others is False else member(None, others)


def declared_keys(schema: Mapping[str, Any]) -> list[str]:
    return [*schema.get("properties", ()), *schema.get("required", ())]


def json_rule(grammar: Grammar, schema: Any, root: Any) -> str:
    return grammar.rule(json_source(standalone(schema, root)))


def misread(rivals: frozenset[str], closer_start: str) -> list[Lexeme]:
    """Strings that the parser would take for a value of one of these other types."""
    found = []
    # A string must also stop being possible where the tag after a scalar starts, or the lexer
    # would stay with the string.
    tag = quoted(closer_start)
    for kind in sorted(rivals):
        if kind in _SCALAR_TEXT:
            found.append(regex(rf"[ \t\r\n]*({_SCALAR_TEXT[kind]})([ \t\r\n]*|{tag}(?s:.*))"))
        else:
            found.append(regex(rf"[ \t\r\n]*{_CONTAINER_START[kind]}(?s:.*)"))
    return found
