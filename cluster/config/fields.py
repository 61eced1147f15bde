"""The types of the configuration's values, and the base of its sections."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, but YAML reads this value as {str(value).lower()}")
    return value


def _printable(name: str) -> str:
    # Names travel in headers, URLs and the names of Serve applications.
    if not name or not all(c.isascii() and (c.isalnum() or c in "._-/:@+") for c in name):
        raise ValueError(f"{name!r} is not a name: use letters, digits and . _ - / : @ +")
    return name


def _alias(alias: str) -> str:
    _printable(alias.replace("*", "") or alias.replace("*", "_"))
    return alias


def _host(entry: str) -> str:
    if not re.fullmatch(r"(\*\.)?[^*/\s]+", entry):
        raise ValueError(f"{entry!r} is not a host: write host, host:port or *.domain, with no URL")
    return entry


def _origin(entry: str) -> str:
    origin = entry.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError(f"{entry!r} is not an origin: write it as in https://chat.example.com")
    return origin


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_printable)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Aliases = Annotated[tuple[Annotated[str, AfterValidator(_alias)], ...], BeforeValidator(as_list)]
Host = Annotated[str, AfterValidator(_host)]
Origin = Annotated[str, AfterValidator(_origin)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[PositiveInt, BeforeValidator(_no_boolean)]
CountOrZero = Annotated[NonNegativeInt, BeforeValidator(_no_boolean)]
Seconds = Annotated[NonNegativeFloat, BeforeValidator(_no_boolean)]
Weight = Annotated[NonNegativeFloat, BeforeValidator(_no_boolean)]
Amount = Annotated[PositiveFloat, BeforeValidator(_no_boolean)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, data: Any) -> Any:
        """A key whose lines were all commented out takes its default."""
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
