"""Input items: as a client sends them, as they are stored, and as a conversation."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from router.api.common.body import Body
from router.api.common.media_parts import MediaPart, media_part
from router.store.tenant_responses import Json
from router.types.conversation import Message, Piece, ToolCall

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def _texts(content: Any) -> Any:
    if isinstance(content, str):
        return [content]
    return [_text(part) for part in content] if isinstance(content, list) else content


def _parts(content: Any) -> Any:
    return [_part(part) for part in content] if isinstance(content, list) else _texts(content)


def _part(part: Any) -> str | MediaPart:
    match part:
        case {"type": str(kind)} if kind not in (*_TEXT_PARTS, "refusal"):
            return media_part(part)
    return _text(part)


def _text(part: Any) -> str:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"expected text here, not a part of type {kind!r:.60}")
    raise ValueError('a part must look like {"type": "input_text", "text": "..."}')


class TextPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Texts = Annotated[list[str], BeforeValidator(_texts, json_schema_input_type=str | list[TextPart])]
Parts = Annotated[
    list[str | MediaPart],
    BeforeValidator(_parts, json_schema_input_type=str | list[TextPart | MediaPart]),
]


class MessageItem(Body):
    type: Literal["message"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = []

    def stored(self) -> Json:
        part: Json = {"type": "input_text"}
        if self.role == "assistant":
            part = {"type": "output_text", "annotations": []}
        return _stored(self, "msg", content=_stored_parts(self.content, part))


class FunctionCallItem(Body):
    type: Literal["function_call"]
    id: str | None = None
    call_id: str
    name: str
    arguments: str = ""

    def stored(self) -> Json:
        return _stored(self, "fc")


class FunctionOutputItem(Body):
    type: Literal["function_call_output"]
    id: str | None = None
    call_id: str
    output: Parts = []

    def stored(self) -> Json:
        texts = [part for part in self.output if isinstance(part, str)]
        if len(texts) == len(self.output):
            return _stored(self, "fco", output="".join(texts))
        return _stored(self, "fco", output=_stored_parts(self.output, {"type": "input_text"}))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    id: str | None = None
    content: Texts = []
    summary: Texts = []
    encrypted_content: str = Field("", exclude=True)

    def stored(self) -> Json:
        if self.encrypted_content and not (self.content or self.summary):
            raise RequestError(
                "A reasoning item has only encrypted_content, which is another server's. "
                "Leave the item out.",
                "input",
            )
        return _stored(
            self,
            "rs",
            content=[{"type": "reasoning_text", "text": text} for text in self.content],
            summary=[{"type": "summary_text", "text": text} for text in self.summary],
        )


class ItemReference(Body):
    """An output item of a stored response."""

    type: Literal["item_reference"]
    id: str


Item = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem | ItemReference


def _typed(items: Any) -> Any:
    """Text is a user's message, and an item without a type is a message or a reference."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [
        item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
        if isinstance(item, dict) and item.get("type") is None
        else item
        for item in items
    ]


Items = Annotated[
    list[Annotated[Item, Field(discriminator="type")]],
    BeforeValidator(_typed, json_schema_input_type=str | list[Item]),
]


def _stored(item: Body, prefix: str, **parts: Any) -> Json:
    fields = item.model_dump() | parts
    return fields | {
        "id": fields["id"] or f"{prefix}_{secrets.token_hex(12)}",
        "status": "completed",
    }


def _stored_parts(parts: list[str | MediaPart], text_part: Json) -> list[Json]:
    return [
        text_part | {"text": part} if isinstance(part, str) else part.model_dump(exclude_none=True)
        for part in parts
    ]


def messages_of(items: Iterable[Json]) -> list[Message]:
    """Reasoning, text and calls that follow each other are one turn of the assistant."""
    messages: list[Message] = []
    turn: list[Json] = []
    called: dict[str, str] = {}
    last_kind, has_calls = None, False
    for item in items:
        kind, role = item["type"], item.get("role", "assistant")
        by_assistant = role == "assistant" and kind != "function_call_output"
        # Text that follows text is a new turn. After a call it is not, as the result must be next.
        if turn and (not by_assistant or (kind == last_kind == "message" and not has_calls)):
            messages.append(_assistant(turn))
            turn, has_calls = [], False
        last_kind = kind
        if by_assistant:
            turn.append(item)
            if kind == "function_call":
                called[item["call_id"]], has_calls = item["name"], True
        elif kind == "message":
            messages.append(
                Message("user" if role == "user" else "system").holding(_pieces(item["content"]))
            )
        elif (call := item["call_id"]) in called:
            messages.append(
                Message("tool", name=called[call], tool_call_id=call).holding(
                    _pieces(item["output"])
                )
            )
        else:
            raise RequestError(
                f"No function_call with the call_id {call[:200]!r} comes before its output. "
                "Send the call too, or set previous_response_id.",
                "input",
            )
    return [*messages, _assistant(turn)] if turn else messages


def _assistant(items: list[Json]) -> Message:
    thoughts = (_joined(i) or _joined(i, "summary") for i in items if i["type"] == "reasoning")
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    message = Message("assistant", reasoning="".join(thoughts), tool_calls=_calls(items))
    return message.holding(_pieces(parts))


def _pieces(content: str | list[Json]) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else media_part(part).attachment() for part in content]


def _calls(items: list[Json]) -> tuple[ToolCall, ...]:
    calls = (item for item in items if item["type"] == "function_call")
    return tuple(ToolCall(call["call_id"], call["name"], call["arguments"]) for call in calls)


def _joined(item: Json, field: str = "content") -> str:
    return "".join(part["text"] for part in item[field])
