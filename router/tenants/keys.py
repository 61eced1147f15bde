"""API keys, from a file that is read again when it changes."""

import hashlib
import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from cluster.config import Amount, Name, Names, Section
from cluster.errors import ConfigError, UnknownKeyError
from cluster.yaml_file import read_yaml

logger = logging.getLogger(__name__)

_RECHECK_S = 1.0


class Key(Section):
    key: str | None = Field(None, min_length=1, repr=False)
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    tenant: Name
    models: Names | None = None  # None allows all.
    weight: Amount = 1.0
    priority: int = 0
    requests_per_minute: Amount | None = None
    tokens_per_minute: Amount | None = None
    cache_group: Name | None = None
    operator: bool = False
    inspect: bool = False  # Full logits and hidden states tell much about a model's weights.

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either key or its sha256")
        return self

    @cached_property
    def digest(self) -> str:
        return self.sha256.lower() if self.sha256 else _digest(self.key or "")


class Keys(Section):
    keys: tuple[Key, ...]  # Required, so that a file caught half-written locks no one out.

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        first: dict[str, int] = {}
        for position, key in enumerate(self.keys):
            if (earlier := first.setdefault(key.digest, position)) != position:
                raise ValueError(f"keys[{earlier}] and keys[{position}] are the same key")
        return self


# Stands for every caller of a server that has no keys.
ANYONE = Key(key="anyone", tenant="default", operator=True, inspect=True)


class KeyFile:
    """A file that cannot be read leaves the last good keys in force: at first, none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self._keys: dict[str, Key] = {}
        self._stamp: object = object()
        self._next_check = 0.0

    def find(self, secret: str | None) -> Key:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _RECHECK_S
            self._reload()
        if not secret:
            raise UnknownKeyError("This server needs an API key: send Authorization: Bearer KEY.")
        if key := self._keys.get(_digest(secret)):
            return key
        raise UnknownKeyError("This API key is not valid.")

    def _reload(self) -> None:
        try:
            stat = self.path.stat()
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_size
        except OSError:
            stamp = None
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            self._keys = {key.digest: key for key in read_yaml(self.path, Keys).keys}
            self.problem = None
        except ConfigError as error:
            self.problem = str(error)
            logger.error("The API keys stay as they were. %s", error)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
