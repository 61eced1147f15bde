"""Turns of content blocks, and the messages that they stand for."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from router.api.body import Body
from router.conversation import Message, Role, ToolCall
from router.formats.turns import paragraphs

_KINDS = {
    "system": ("text",),
    "user": ("text", "tool_result"),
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
    content: Texts = []
    is_error: bool = False

    def message(self) -> Message:
        # Templates have no place for the flag, so the model is told in words.
        text = ("Error: " if self.is_error else "") + joined(self.content)
        return Message("tool", text, tool_call_id=self.tool_use_id)


BlockParam = Annotated[
    TextParam | ThinkingParam | RedactedThinkingParam | ToolUseParam | ToolResultParam,
    Field(discriminator="type"),
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[BlockParam, _only(*_KINDS["assistant"], "tool_result")]],
        BeforeValidator(_blocks, json_schema_input_type=str | list[BlockParam]),
    ] = []


def joined(blocks: Sequence[BlockParam]) -> str:
    return "".join([block.text for block in blocks if isinstance(block, TextParam)])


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
    text = paragraphs(*(joined(turn.content) for turn in turns))
    results = [block.message() for block in blocks if isinstance(block, ToolResultParam)]
    yield from results
    if text or not results:
        yield Message(
            role,
            text,
            reasoning=paragraphs(*(b.thinking for b in blocks if isinstance(b, ThinkingParam))),
            tool_calls=tuple(b.call() for b in blocks if isinstance(b, ToolUseParam)),
        )
