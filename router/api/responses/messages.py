"""Stored items as the messages of a conversation."""

import json
from collections.abc import Iterable

from cluster.errors import RequestError
from router.api.common.media_parts import media_part, pieces_of
from router.api.common.tools import arguments_of, declaration
from router.api.responses.tools import TOOL_SEARCH, loaded_by, qualified
from router.formats.turns import paragraphs
from router.store.tenant_responses import Json
from router.types.conversation import Message, Piece, ToolCall, joined


def messages_of(items: Iterable[Json]) -> list[Message]:
    """Reasoning, text and calls that follow each other are one turn of the assistant."""
    messages: list[Message] = []
    called: dict[str, str] = {}
    turn: list[Message] = []
    last_kind, has_calls = None, False
    for item in items:
        if (message := _message(item, called)) is None:
            continue
        kind, by_assistant = item["type"], message.role == "assistant"
        # Text that follows text is a new turn. After a call it is not, as the result must be next.
        if turn and (not by_assistant or (kind == last_kind == "message" and not has_calls)):
            messages.append(_as_one(turn))
            turn, has_calls = [], False
        (turn if by_assistant else messages).append(message)
        called.update((call.id, call.name) for call in message.tool_calls)
        last_kind, has_calls = kind, has_calls or bool(message.tool_calls)
    return [*messages, _as_one(turn)] if turn else messages


def _message(item: Json, called: dict[str, str]) -> Message | None:
    """None for what the model does not get: a hosted tool's work, or reasoning with no text."""
    match item:
        case {"type": "message", "role": role}:
            message = Message("system" if role == "developer" else role)
            return message.of_parts(_pieces(item["content"]))
        case {"type": "reasoning"}:
            thought = joined(part["text"] for part in item["content"] or item["summary"])
            return Message("assistant", reasoning=thought) if thought else None
        case {"type": "function_call" | "custom_tool_call"}:
            arguments = arguments_of(item["input"]) if "input" in item else item["arguments"]
            return _call(item, qualified(item.get("namespace"), item["name"]), arguments)
        case {"type": "tool_search_call", "call_id": _}:
            return _call(item, TOOL_SEARCH, json.dumps(item["arguments"], ensure_ascii=False))
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            return _result(item, called).of_parts(_pieces(item["output"]))
        case {"type": "tool_search_output", "call_id": _}:
            return _result(item, called).holding([_declarations(item) or "No tool was found."])
    return Message("system", text) if (text := _declarations(item)) else None


def _call(item: Json, name: str, arguments: str) -> Message:
    return Message("assistant", tool_calls=(ToolCall(item["call_id"], name, arguments),))


def _result(item: Json, called: dict[str, str]) -> Message:
    if (call := item["call_id"]) not in called:
        raise RequestError(
            f"No {item['type'].removesuffix('_output')} with the call_id {call[:200]!r} comes "
            "before its output. Send the call too, or set previous_response_id.",
            "input",
        )
    return Message("tool", name=called[call], tool_call_id=call)


def _declarations(item: Json) -> str:
    return paragraphs(*(declaration(each.tool) for each in loaded_by(item)))


def _as_one(turn: list[Message]) -> Message:
    return Message(
        "assistant",
        reasoning=joined(part.reasoning for part in turn),
        tool_calls=tuple(call for part in turn for call in part.tool_calls),
    ).of_parts(piece for part in turn for piece in part.pieces)


def _pieces(content: str | list[Json]) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return pieces_of(part["text"] if "text" in part else media_part(part) for part in content)
