"""Reads a request's body as JSON, whatever content type it was sent with."""

import json
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from cluster.config.validation import complaint, location
from cluster.errors import RequestError

MAX_NESTING = 64


def _fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Body(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        """Only the first fault is told, and to list a million would take gigabytes."""
        schema = handler(source)
        _fail_fast(schema)
        return schema


Schema = TypeVar("Schema", bound=BaseModel)


def parse_body(body: bytes, schema: type[Schema]) -> Schema:
    try:
        data = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        _refuse_nesting()
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    _check_values(data)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        message = complaint(first)
        raise RequestError(
            message if first["loc"] else f"Body: {message}", location(first) or None
        ) from None


def _check_values(data: Any) -> None:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += value.keys()
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str) and not value.isascii():
                _check_characters(value)
        if not below:
            return
        level = below
    _refuse_nesting()


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise RequestError(
            f"A string has {half}, which is half of a character. Cut text between characters."
        ) from None


def _refuse_nesting() -> NoReturn:
    raise RequestError(f"The body is nested more than {MAX_NESTING} levels deep.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
