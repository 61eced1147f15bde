"""A pool's `kv_cache`: where prefixes go when the engine's own KV cache is full."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, model_validator

from cluster.config.fields import Section

DEFAULT_DISK_BYTES = 16 * 2**30
_LEAST_BYTES = 2**20
_BYTE_SIZE = TypeAdapter(ByteSize)


def _in_bytes(value: Any) -> int:
    try:
        # Kubernetes writes 4Gi for 4GiB.
        size = int(_BYTE_SIZE.validate_python(re.sub(r"(?i)i$", "iB", str(value).strip())))
    except ValidationError:
        size = -1
    if size < 0 or not re.fullmatch(r"[\d.]+ *[a-zA-Z]*", str(value).strip()):  # Not 1,5GB.
        raise ValueError(f"{value!r} is not a size: write it as in 512MiB or 4GiB, or 0 for none")
    if 0 < size < _LEAST_BYTES:
        raise ValueError(f"{value!r} is only {size} bytes: give a unit, as in 512MiB or 4GiB")
    return size


Size = Annotated[int, BeforeValidator(_in_bytes, json_schema_input_type=int | str)]


class KvCacheConfig(Section):
    memory: Size | None = None  # For each replica. Unset, the engine takes a little.
    disk: Size | None = None  # For all replicas that have the same folder.
    path: Annotated[str, Field(min_length=1)] | None = None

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
