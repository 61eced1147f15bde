"""The OpenAPI document.

FastAPI would describe a body only if it also parsed it, and it parses by content type. So a route
reads its own body, and declares its shapes with `documented`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Shapes:
    body: Any
    reply: Any
    event: Any


def documented(
    *, body: Any = None, reply: Any = None, event: Any = None
) -> Callable[[Endpoint], Endpoint]:
    """Declare a route's body, its JSON reply and the data of its events, under its decorator.

    Each is a type that Pydantic can describe: a model, a `TypedDict`, or a union or list of them.
    """

    def declare(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["shapes"] = Shapes(body, reply, event)
        return endpoint

    return declare
