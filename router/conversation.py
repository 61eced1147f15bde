"""The neutral conversation that every API translates into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text. In a client's history it may be empty or broken.


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # A JSON schema.
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None  # None leaves it to the template.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # The answer goes on from the last message, which is the assistant's.


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None  # With "required": the one tool to call, once.
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Constraint:
    """The shape that the answer must have."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any  # A schema, a pattern, a list of strings, or GBNF or Lark text.
    param: str  # The request's field, for error messages.
