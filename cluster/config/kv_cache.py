"""A pool's `kv_cache`: where prefixes go when the engine's own KV cache is full."""

import re
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from cluster.config.fields import Section

DEFAULT_DISK_BYTES = 16 * 2**30
_LEAST_BYTES = 2**20
_PREFIXES = "kmgt"
# The B may be left out, as in Kubernetes. The chart's `tokenyard.bytes` reads the same forms.
_SIZE = re.compile(rf"(\d*\.?\d+) *(?:([{_PREFIXES}])(i?))?b?", re.ASCII)


def _in_bytes(value: Any) -> int:
    if not (match := _SIZE.fullmatch(str(value).strip().lower())):
        raise ValueError(f"{value!r} is not a size: write it as in 512MiB or 4GiB, or 0 for none")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    size = Decimal(number) * (1024 if binary else 1000) ** power
    if 0 < size < _LEAST_BYTES:
        remedy = "give a larger size" if prefix else "give a unit"
        raise ValueError(f"{value!r} is less than 1 MiB: {remedy}, as in 512MiB or 4GiB")
    return int(size)


def format_size(size: int) -> str:
    """In the largest unit that is exact to two decimals, so that 4GB does not read as 3.73 GiB."""
    for power in range(len(_PREFIXES), 1, -1):
        for base, suffix in (1024, "iB"), (1000, "B"):
            if size >= base**power and size * 100 % base**power == 0:
                return f"{size / base**power:g} {_PREFIXES[power - 1].upper()}{suffix}"
    return f"{size / 2**20:.1f} MiB" if size else "0"


def _folder(path: str) -> str:
    if "://" in path:
        raise ValueError("expected a folder, not a URL: mount the storage, and give its path")
    return path


Size = Annotated[int, BeforeValidator(_in_bytes, json_schema_input_type=int | str)]


class KvCacheConfig(Section):
    model_config = ConfigDict(title="kv_cache")  # As the message for a misplaced key names it.

    memory: Size | None = None  # For each replica. Unset, the engine takes a little.
    disk: Size | None = None  # For all replicas that have the same folder.
    path: Annotated[str, Field(min_length=1), AfterValidator(_folder)] | None = None

    @property
    def disk_bytes(self) -> int:
        if self.disk is None:
            return DEFAULT_DISK_BYTES if self.path else 0
        return self.disk

    @model_validator(mode="after")
    def _path_is_used(self) -> Self:
        if self.path and self.disk == 0:
            raise ValueError("path is set, but disk is 0: give disk a size, or remove path")
        return self
