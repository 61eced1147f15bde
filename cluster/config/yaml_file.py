"""Reads a YAML file into a schema, and says in one line what is wrong with it."""

import difflib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cluster.config.validation import complaint, location
from cluster.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, schema: type[Schema]) -> Schema:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return validated(_parsed(content, path) or {}, schema, str(path))
    except ConfigError as error:
        if "\N{NO-BREAK SPACE}".encode() not in content:
            raise
        hint = "The file has no-break spaces, as from a web page: type plain ones."
        raise ConfigError(f"{error} {hint}") from None


def _parsed(content: bytes, path: Path) -> object:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: {error.reason}. Save the file as UTF-8.") from None
    except ValueError as error:  # As for 2026-02-30, which YAML takes for a date.
        raise ConfigError(f"{path} has a bad date or number ({error}): put it in quotes.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a configuration.") from None


def validated(data: object, schema: type[Schema], origin: str) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and the typo is the cause.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise ConfigError(f"{origin}: {_describe(first, schema)}") from None


def _describe(error: ErrorDetails, schema: type[BaseModel]) -> str:
    if error["type"] != "extra_forbidden":
        return complaint(error)
    key, owners = str(error["loc"][-1]), dict(_keys(schema))
    if key in owners:
        hint = f"It belongs in {owners[key]}."
    elif close := difflib.get_close_matches(key.lower(), owners, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = "See docs/configuration.md."
    return f"{location(error)} is not a known key. {hint}"


def _keys(schema: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Each key that the schema has at any depth, with the section that holds it."""
    document = schema.model_json_schema()
    for section in document.get("$defs", {}).values():
        name = section["title"].removesuffix("Config").lower()
        yield from ((key, f"the {name} section") for key in section.get("properties", ()))
    yield from ((key, "the top level") for key in document["properties"])
