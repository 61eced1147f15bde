"""Hands a conversation to a Jinja chat template, in the shapes that this template reads."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jinja2

from cluster.errors import RequestError
from router.formats.turns import named_results
from router.types.conversation import Conversation, Message, Tool, ToolCall

REASONING_PART = "a part of the content"
REASONING_BLOCK = "a block of the content"

_OURS = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


@dataclass(frozen=True, slots=True)
class Shapes:
    """The form in which a template wants each part. The defaults are the commonest."""

    content: Literal["string", "parts", "parts, but the assistant's"] = "string"
    text_key: str = "text"  # Where a part has its text.
    no_tools: Literal["none", "empty list"] = "none"
    tools: Literal["variable", "on a message"] = "variable"
    complete_tools: bool = False  # Whether a tool must have a description and parameters.
    calls: Literal["object", "string", "metadata"] = "object"  # How a call's arguments are held.
    silent_call: Literal[""] | None = ""  # The content of a turn that has only calls.
    result_role: str = "tool"
    named_results: bool = False
    reasoning_key: str | None = None  # Or a part, or a block. None if it reads none.
    always_reasoning: bool = False  # Whether that key must be there even when empty.
    # The variables that switch thinking on (under True) and off (under False).
    thinking: Mapping[bool | None, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    jinja: jinja2.Template
    special_tokens: Mapping[str, str]
    shapes: Shapes = Shapes()

    def reading(self, text_key: str) -> "ChatTemplate":
        return replace(self, shapes=replace(self.shapes, text_key=text_key))

    def write(self, conversation: Conversation) -> str:
        variables = self._variables(conversation)
        try:
            return self.jinja.render(variables)
        # A template is a program of its own, and input that it did not foresee can raise anything.
        except Exception as error:
            cause = " ".join(str(error).split())
            raise RequestError(
                f"The model's chat template refused the conversation: {cause}", "messages"
            ) from error

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        for name in conversation.template_kwargs:
            if name in _OURS or name in self.special_tokens or name in self.jinja.globals:
                raise RequestError(
                    f"chat_template_kwargs cannot set {name!r}, which the server sets; remove it.",
                    "chat_template_kwargs",
                )
        turns = conversation.messages
        if self.shapes.named_results:
            turns = tuple(named_results(turns))
        messages = [entry for turn in turns for entry in self._entries(turn)]
        tools = [describe(self._completed(tool)) for tool in conversation.tools]
        if tools and self.shapes.tools == "on a message":
            messages.insert(0, {"role": "system", "content": "", "tools": tools})
        return {
            "documents": list(conversation.documents) or None,
            **self.shapes.thinking.get(conversation.thinking, {}),
            **conversation.template_kwargs,
            **self.special_tokens,
            "messages": messages,
            "tools": tools or (None if self.shapes.no_tools == "none" else []),
            "add_generation_prompt": conversation.generation_prompt and not conversation.continues,
        }

    def _entries(self, message: Message) -> Iterator[dict[str, Any]]:
        if self.shapes.calls != "metadata" or not message.tool_calls:
            yield self._entry(message)
            return
        # GLM-4 has no `tool_calls`: a call is a turn whose header names the tool.
        if message.content:
            yield self._entry(replace(message, tool_calls=()))
        for call in message.tool_calls:
            yield {"role": "assistant", "metadata": call.name, "content": call.arguments}

    def _entry(self, message: Message) -> dict[str, Any]:
        # What is absent is left out, since templates print None as a word.
        shapes = self.shapes
        entry: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.name:
            entry["name"] = message.name
        if message.role == "tool":
            entry |= {"role": shapes.result_role, "tool_call_id": message.tool_call_id}
        if message.tool_calls:
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
            if not message.content and shapes.silent_call is None:
                entry["content"] = None
        if message.role == "assistant" and shapes.reasoning_key == REASONING_BLOCK:
            # Such a template takes blocks in all of the assistant's turns, or in none.
            texts = {"thoughts": message.reasoning, "response": message.content}
            blocks = [{"type": kind, "text": text} for kind, text in texts.items() if text]
            entry["content"] = {"blocks": blocks}
        elif message.reasoning and shapes.reasoning_key == REASONING_PART:
            entry["content"] = [
                {"type": "thinking", "thinking": message.reasoning},
                {"type": "text", "text": message.content},
            ]
        elif message.reasoning or (shapes.always_reasoning and message.role == "assistant"):
            entry[shapes.reasoning_key or "reasoning_content"] = message.reasoning
        return entry

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        shape = self.shapes.content
        plain = shape == "string" or (shape != "parts" and message.role == "assistant")
        if plain and not message.media:
            return message.content
        return [
            {"type": "text", self.shapes.text_key: piece}
            if isinstance(piece, str)
            else {"type": piece.kind, piece.kind: ""}  # Some templates look for the key alone.
            for piece in message.pieces or [""]
        ]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.loads(call.arguments) if self.shapes.calls == "object" else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _completed(self, tool: Tool) -> Tool:
        if not self.shapes.complete_tools:
            return tool
        parameters = dict(tool.parameters or {"type": "object"})
        parameters.setdefault("properties", {})
        return replace(tool, description=tool.description or "", parameters=parameters)


def describe(tool: Tool) -> dict[str, Any]:
    """A tool as OpenAI's API spells it, which is how models have seen tools."""
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}
