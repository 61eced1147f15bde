"""What a database must do to hold responses."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from cluster.errors import UnavailableError

# Covers the tables, the keys, and the JSON in each field. A release that changes any of them
# raises the number and goes on reading the samples in tests/router/api/responses/samples.
FORMAT_VERSION = 1

TIMEOUT_S = 5.0


class StoreError(UnavailableError):
    """The response store cannot be used."""


class Backend(Protocol):
    """Records of named fields, each of which expires whole. Every call is atomic.

    A call that fails, or takes longer than `TIMEOUT_S`, raises `StoreError`.
    """

    async def open(self) -> None:
        """Set up an empty store, and refuse one of a newer format."""

    async def put(self, key: str, fields: Mapping[str, bytes], ttl_s: float) -> None: ...

    async def read(self, key: str, *fields: str) -> list[bytes | None]: ...

    async def update(self, key: str, fields: Mapping[str, bytes], unless: str) -> bool:
        """Set fields of a record, if it exists and lacks the field `unless`."""

    async def renew(self, keys: Sequence[str], ttl_s: float) -> None: ...

    async def delete(self, key: str) -> bool: ...

    async def close(self) -> None: ...


def check_format(found: int, place: str) -> None:
    if found > FORMAT_VERSION:
        raise StoreError(
            f"The response store {place} has format {found}, and this release reads up to format "
            f"{FORMAT_VERSION}. Upgrade Tokenyard, or set responses.store to another place."
        )
