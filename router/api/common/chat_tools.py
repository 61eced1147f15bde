"""The tools of a chat completion request, the choice among them, and their calls in history."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.common.body import Body, by_type
from router.api.common.tools import (
    OPENAI_HOSTED,
    Function,
    Hosted,
    TextGrammar,
    ToolName,
    arguments_of,
    text_tool,
)
from router.types.conversation import Tool, ToolCall


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        return self.function.tool()


class AnyText(Body):
    type: Literal["text"]
    grammar: None = None


class GrammarText(Body):
    type: Literal["grammar"]
    grammar: TextGrammar


class Custom(Body):
    name: ToolName
    description: str | None = None
    format: AnyText | GrammarText = Field(AnyText(type="text"), discriminator="type")


class CustomTool(Body):
    type: Literal["custom"]
    custom: Custom

    def tool(self) -> Tool:
        return text_tool(self.custom.name, self.custom.description, self.custom.format.grammar)


ChatTool = Annotated[
    FunctionTool | CustomTool | Hosted,
    by_type(
        {"function": FunctionTool, "custom": CustomTool, OPENAI_HOSTED: Hosted},
        "function and custom tools",
        default="function",
    ),
]


def _json_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class FunctionCall(Body):
    name: str
    arguments: Annotated[str, BeforeValidator(_json_text)] = ""


class FunctionCallInHistory(Body):
    id: str = ""
    function: FunctionCall

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class CustomCall(Body):
    name: str
    input: str = ""


class CustomCallInHistory(Body):
    type: Literal["custom"]
    id: str = ""
    custom: CustomCall

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.custom.name, arguments_of(self.custom.input))


CallInHistory = Annotated[
    FunctionCallInHistory | CustomCallInHistory,
    by_type({"custom": CustomCallInHistory, ".*": FunctionCallInHistory}, "calls"),
]


class Choice(Body):
    mode: Literal["none", "auto", "required"]
    name: str | None = None
    allowed: list[str] | None = None


def _choice(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required":
            return {"mode": value}
        case {"allowed_tools": {"tools": list(tools), **rest}}:
            names = [_name(tool) for tool in tools if not _is_hosted(tool)]
            return {"mode": rest.get("mode") or "auto", "allowed": names}
    return {"mode": "required", "name": _name(value)}


def _name(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            return name
    raise ValueError('expected "none", "auto", "required", a tool by name, or allowed_tools')


def _is_hosted(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.keys() == {"type"}


class Named(Body):
    name: str


class NamedFunction(Body):
    function: Named


class NamedCustom(Body):
    custom: Named


class Allowed(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedFunction | NamedCustom]


class AllowedChoice(Body):
    allowed_tools: Allowed


# The forms on the wire, for the OpenAPI document.
_CHOICES = Literal["none", "auto", "required"] | NamedFunction | NamedCustom | Named | AllowedChoice

GivenChoice = Annotated[Choice | None, BeforeValidator(_choice, json_schema_input_type=_CHOICES)]
