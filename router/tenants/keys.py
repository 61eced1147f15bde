"""API keys, and what each allows."""

import hashlib
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from cluster.config.fields import Amount, Count, Name, Names, Section


class Key(Section):
    key: str | None = Field(default=None, min_length=1, repr=False)
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    tenant: Name
    name: Name | None = None  # Stands for it in the request log.
    models: Names | None = None  # None allows all.
    weight: Amount = 1.0
    priority: int = 0
    requests_per_minute: Amount | None = None
    tokens_per_minute: Amount | None = None
    cache_group: Name | None = None
    operator: bool = False
    inspect: bool = False  # Full logits and hidden states tell much about a model's weights.

    @model_validator(mode="before")
    @classmethod
    def _blank_models_are_none(cls, data: Any) -> Any:
        """Commenting out a key's last model must not give it all the others."""
        if isinstance(data, dict) and data.get("models", ()) is None:
            return data | {"models": ()}
        return data

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either key or its sha256")
        return self

    @cached_property
    def digest(self) -> str:
        return self.sha256.lower() if self.sha256 else digest_of(self.key or "")


class TenantLimits(Section):
    """Over all of a tenant's keys, models and routers."""

    model_config = ConfigDict(title="Tenants")  # The section that a misplaced key is sent to.

    requests_per_minute: Amount | None = None
    tokens_per_minute: Amount | None = None
    max_sequences: Count | None = None  # At once.
    max_tokens: Count | None = None  # Of one answer.


UNLIMITED = TenantLimits()


class Keys(Section):
    keys: tuple[Key, ...]
    # None is a tenant whose every line is commented out.
    tenants: dict[Name, TenantLimits | None] = Field(default_factory=dict)

    @property
    def keyless_tenants(self) -> list[str]:
        """Likely typos. They are no error, or revoking a tenant's last key would not count."""
        return sorted(self.tenants.keys() - {key.tenant for key in self.keys} - {ANYONE.tenant})

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        first: dict[str, int] = {}
        for position, key in enumerate(self.keys):
            if (earlier := first.setdefault(key.digest, position)) != position:
                raise ValueError(f"keys[{earlier}] and keys[{position}] are the same key")
        return self


# Stands for every caller of a server that has no keys.
ANYONE = Key(key="anyone", tenant="default", operator=True, inspect=True)


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
