"""Input items, as a client sends them and as they are stored."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from router.api.common.body import Body, by_type
from router.api.common.media_parts import MediaPart, media_part
from router.api.common.tools import OPENAI_HOSTED, Hosted
from router.api.responses.tools import Tools
from router.store.tenant_responses import Json
from router.types.conversation import joined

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
    namespace: str | None = None
    arguments: str = ""

    def stored(self) -> Json:
        return _stored(self, "fc")


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    id: str | None = None
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""

    def stored(self) -> Json:
        return _stored(self, "ctc")


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    id: str | None = None
    call_id: str | None = None  # A search that a server ran has none.
    execution: Literal["server", "client"] = "client"
    arguments: Any = {}

    def stored(self) -> Json:
        return _stored(self, "tsc")


class LoadedToolsItem(Body):
    type: Literal["tool_search_output", "additional_tools"]
    id: str | None = None
    call_id: str | None = None
    execution: str | None = None
    role: str | None = None
    tools: Tools = []

    def stored(self) -> Json:
        return _stored(self, "tso")


class HostedItem(Hosted):
    model_config = ConfigDict(extra="allow")

    id: str | None = None

    def stored(self) -> Json:
        return _stored(self, "item")


class FunctionOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    id: str | None = None
    call_id: str
    output: Parts = []

    def stored(self) -> Json:
        texts = [part for part in self.output if isinstance(part, str)]
        if len(texts) == len(self.output):
            return _stored(self, "fco", output=joined(texts))
        return _stored(self, "fco", output=_stored_parts(self.output, {"type": "input_text"}))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    id: str | None = None
    content: Texts = []
    summary: Texts = []
    encrypted_content: str = Field("", exclude=True)

    @property
    def is_unreadable(self) -> bool:
        """It has only another server's cipher text."""
        return bool(self.encrypted_content) and not (self.content or self.summary)

    def stored(self) -> Json:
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


Item = (
    MessageItem
    | FunctionCallItem
    | CustomCallItem
    | SearchCallItem
    | FunctionOutputItem
    | LoadedToolsItem
    | ReasoningItem
    | ItemReference
    | HostedItem
)

_BY_TYPE: dict[str, type[Body]] = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    "tool_search_call": SearchCallItem,
    "(function|custom_tool)_call_output": FunctionOutputItem,
    "tool_search_output|additional_tools": LoadedToolsItem,
    "reasoning": ReasoningItem,
    "item_reference": ItemReference,
    OPENAI_HOSTED: HostedItem,
}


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
    list[Annotated[Item, by_type(_BY_TYPE, "messages, reasoning, calls and their outputs")]],
    BeforeValidator(_typed, json_schema_input_type=str | list[Item]),
]


def _stored(item: Body, prefix: str, **parts: Any) -> Json:
    fields = item.model_dump(exclude_none=True) | parts
    return fields | {
        "id": fields.get("id") or f"{prefix}_{secrets.token_hex(12)}",
        "status": "completed",
    }


def _stored_parts(parts: list[str | MediaPart], text_part: Json) -> list[Json]:
    return [
        text_part | {"text": part} if isinstance(part, str) else part.model_dump(exclude_none=True)
        for part in parts
    ]
