"""Turns of content blocks, and the messages that they stand for."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from router.api.common.body import Body
from router.api.common.media_parts import base64_url
from router.formats.turns import paragraphs
from router.types.conversation import Attachment, Message, Piece, Role, ToolCall

_KINDS = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _only(*kinds: str) -> BeforeValidator:
    def check(block: Any) -> Any:
        if isinstance(block, dict) and (kind := block.get("type")) not in kinds:
            raise ValueError(f"this server takes {', '.join(kinds)} blocks here, not {kind!r:.60}")
        return block

    return BeforeValidator(check)


class TextParam(Body):
    type: Literal["text"]
    text: str


Texts = Annotated[
    list[Annotated[TextParam, _only("text")]],
    BeforeValidator(_blocks, json_schema_input_type=str | list[TextParam]),
]


class Base64Source(Body):
    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageParam(Body):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def attachment(self) -> Attachment:
        source = self.source
        url = source.url if source.type == "url" else base64_url(source.data)
        # This API has no way to ask for more, and its clients scale their own images.
        return Attachment("image", url, detail="high")


ResultBlock = Annotated[TextParam | ImageParam, Field(discriminator="type")]


class ThinkingParam(Body):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingParam(Body):
    """Another server's cipher text, which no model here can read."""

    type: Literal["redacted_thinking"]


class ToolUseParam(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ToolResultParam(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[ResultBlock, _only("text", "image")]],
        BeforeValidator(_blocks, json_schema_input_type=str | list[ResultBlock]),
    ] = []
    is_error: bool = False

    def message(self) -> Message:
        # Templates have no place for the flag, so the model is told in words.
        pieces = ["Error: " if self.is_error else "", *_pieces(self.content)]
        return Message("tool", tool_call_id=self.tool_use_id).holding(pieces)


BlockParam = Annotated[
    TextParam | ImageParam | ThinkingParam | RedactedThinkingParam | ToolUseParam | ToolResultParam,
    Field(discriminator="type"),
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[BlockParam, _only(*_KINDS["assistant"], "image", "tool_result")]],
        BeforeValidator(_blocks, json_schema_input_type=str | list[BlockParam]),
    ] = []


def joined(blocks: Sequence[BlockParam]) -> str:
    return "".join([block.text for block in blocks if isinstance(block, TextParam)])


def _pieces(blocks: Sequence[BlockParam]) -> list[Piece]:
    return [
        block.text if isinstance(block, TextParam) else block.attachment()
        for block in blocks
        if isinstance(block, ImageParam) or (isinstance(block, TextParam) and block.text)
    ]


def messages_of(turns: Sequence[Turn]) -> Iterator[Message]:
    """As in Anthropic's API, neighbouring turns of one role are one turn."""
    for position, turn in enumerate(turns):
        for block in turn.content:
            if block.type not in _KINDS[turn.role]:
                param = f"messages[{position}].content"
                message = f"{param}: a turn of the {turn.role} cannot have a {block.type} block."
                raise RequestError(message, param)
    for role, run in groupby(turns, lambda turn: turn.role):
        yield from _messages(role, list(run))


def _messages(role: Role, turns: list[Turn]) -> Iterator[Message]:
    blocks = [block for turn in turns for block in turn.content]
    said = filter(None, (_pieces(turn.content) for turn in turns))
    pieces = [piece for paragraph in said for piece in ("\n\n", *paragraph)][1:]
    results = [block.message() for block in blocks if isinstance(block, ToolResultParam)]
    yield from results
    if pieces or not results:
        yield Message(
            role,
            reasoning=paragraphs(*(b.thinking for b in blocks if isinstance(b, ThinkingParam))),
            tool_calls=tuple(b.call() for b in blocks if isinstance(b, ToolUseParam)),
        ).holding(pieces)
