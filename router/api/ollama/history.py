"""The `context` of /api/generate: earlier turns, as numbers that the client sends back.

Ollama's are token ids. Ours are the turns' JSON, so that the template writes each turn as it does
in a chat, and a client's text never becomes a control token.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import FailFast, TypeAdapter
from pydantic_core import to_json

from cluster.errors import RequestError
from router.types.conversation import Message, Role

_WIDTH = 3  # Bytes in a number, which then fits a client's signed 32 bits.
_TURNS = TypeAdapter(Annotated[list[tuple[Role, str]], FailFast()])
MAX_NUMBER = 256**_WIDTH - 1


def packed(messages: Iterable[Message]) -> list[int]:
    data = to_json([(message.role, message.content) for message in messages])
    data += b" " * (-len(data) % _WIDTH)
    return [int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH)]


def unpacked(numbers: Sequence[int]) -> list[Message]:
    if not numbers:
        return []
    try:
        turns = _TURNS.validate_json(b"".join(number.to_bytes(_WIDTH) for number in numbers))
    except ValueError:
        raise RequestError(
            "context is not one that this server gave. Send it back unchanged, or use /api/chat.",
            "context",
        ) from None
    return [Message(role, text) for role, text in turns]
