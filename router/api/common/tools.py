"""Tools as the APIs declare them, and the neutral tools that they stand for."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field
from pydantic_core import from_json

from cluster.errors import RequestError
from router.api.common.body import Body
from router.formats.template import describe
from router.formats.turns import paragraphs
from router.types.conversation import TEXT_INPUT, Constraint, Tool, ToolChoice

MAX_TOOLS = 512
# The types of the tools that OpenAI runs itself. A client that declares one expects no call to it.
OPENAI_HOSTED = r"(web_search|file_search|code_interpreter|image_generation|mcp)\w{0,32}"

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]

_TEXT_SCHEMA = {
    "type": "object",
    "properties": {TEXT_INPUT: {"type": "string", "description": "The tool's input, as raw text."}},
    "required": [TEXT_INPUT],
    "additionalProperties": False,
}


class Function(Body):
    name: ToolName
    description: str | None = None
    # With Anthropic's and MCP's names, as a tool pasted from there must not lose its parameters.
    parameters: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema")
    )
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class Hosted(Body):
    """A tool that the API's own server would run, or a record of its work. It is left out."""

    type: str


class TextGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


def text_tool(name: str, description: str | None, grammar: TextGrammar | None) -> Tool:
    """Models know only functions, so a tool that takes free text is one with a single argument."""
    if grammar is None:
        return Tool(name, description, _TEXT_SCHEMA)
    is_lark = grammar.syntax == "lark"
    rule = f"{TEXT_INPUT} must match this {'Lark grammar' if is_lark else 'regular expression'}:"
    return Tool(
        name,
        paragraphs(description or "", f"{rule}\n{grammar.definition}"),
        _TEXT_SCHEMA,
        strict=True,
        text_format=Constraint("grammar" if is_lark else "regex", grammar.definition, "tools"),
    )


def arguments_of(text: str) -> str:
    return json.dumps({TEXT_INPUT: text}, ensure_ascii=False)


def text_of_arguments(arguments: str) -> str:
    """Where no grammar held the call and it has other arguments, all of them as the model wrote."""
    with suppress(ValueError):
        match from_json(arguments):
            case {"input": str(text), **others} if not others:
                return text
    return arguments


def arguments_as_object(arguments: str) -> dict[str, Any]:
    try:
        value: dict[str, Any] = from_json(arguments)
    except ValueError:  # Half of a character, say, which a client's decoder would refuse too.
        return {"raw_arguments": arguments}
    return value


def declaration(tool: Tool) -> str:
    """Tells of a tool in mid-conversation, which leaves the prompt's start as it was."""
    written = json.dumps(describe(tool), ensure_ascii=False)
    return f"You can now call the tool {tool.name}:\n{written}"


def distinct_tools(offered: Iterable[Tool]) -> tuple[Tool, ...]:
    tools = tuple(offered)
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise RequestError(f"Two tools are called {name!r}.", "tools")
    return tools


def chosen_tools(
    tools: tuple[Tool, ...],
    choice: ToolChoice,
    allowed: Collection[str] | None = None,
    param: str = "tool_choice",
) -> tuple[Tool, ...]:
    """Those that the model is offered, once the choice is known to fit them."""
    offered = tuple(tool for tool in tools if allowed is None or tool.name in allowed)
    if choice.mode == "required" and not (offered or allowed):
        raise RequestError(f"{param} asks for a call, but the request has no tools.", param)
    names = {tool.name for tool in tools}
    for name in [choice.name] if choice.name is not None else allowed or ():
        if name not in names:
            raise RequestError(
                f"{param} names {name[:200]!r}, which is not among the tools.", param
            )
    return offered
