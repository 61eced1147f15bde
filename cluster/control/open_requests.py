"""A router's open requests, as other routers and operators are told of them."""

from dataclasses import dataclass
from typing import Literal

State = Literal["running", "waiting", "paused"]


@dataclass(frozen=True, slots=True)
class OpenRequest:
    id: str  # The server's own, as clients choose `request_id` and may repeat it.
    request_id: str | None
    response_id: str | None
    router: str
    tenant: str
    key: str | None
    user: str | None
    client: str | None
    path: str
    model: str
    state: State
    age_s: float
    running_sequences: int
    prompt_tokens: int | None
    generated_tokens: int


@dataclass(frozen=True, slots=True)
class Listing:
    requests: tuple[OpenRequest, ...]  # Not all of them, if there are very many.
    total: int
    orders: frozenset[str] = frozenset()  # Those that it answers.
