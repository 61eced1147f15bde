"""The tools of a Messages request, and the blocks that change them in mid-conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from router.api.common.body import Body, by_type
from router.api.common.tools import Hosted, ToolName, declaration, distinct_tools
from router.types.conversation import Tool

_SEARCH = "tool_search_tool"
# Those that Anthropic runs itself. A client that declares one expects no call to it.
_HOSTED = rf"(web_search|web_fetch|code_execution|advisor|mcp_toolset|{_SEARCH})\w{{0,32}}"


class ToolParam(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool | None = None

    def tool(self, *, listed: bool) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict, listed=listed)


Declared = Annotated[
    ToolParam | Hosted,
    by_type(
        {"custom": ToolParam, _HOSTED: Hosted},
        "tools with a name and an input_schema",
        default="custom",
    ),
]


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str


class NamedTool(Body):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Body):
    type: Literal["tool_definition"]
    definition: ToolParam

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool | DefinedTool = Field(discriminator="type")


class Toolset:
    """The request's tools, as the conversation's blocks are read in their order."""

    def __init__(self, declared: Sequence[Declared]) -> None:
        # A deferred tool waits for a search, and Anthropic's own cannot run here.
        all_listed = any(tool.type.startswith(_SEARCH) for tool in declared)
        tools = distinct_tools(
            tool.tool(listed=all_listed or not tool.defer_loading)
            for tool in declared
            if isinstance(tool, ToolParam)
        )
        self._known = {tool.name: tool for tool in tools}
        self._removed: set[str] = set()
        self._declared: set[str] = {tool.name for tool in tools if tool.listed}

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(tool for name, tool in self._known.items() if name not in self._removed)

    def words_for(self, block: ToolReference | ToolChange) -> str:
        name = block.tool_name if isinstance(block, ToolReference) else block.tool.name
        if block.type == "tool_removal":
            self._removed.add(name)
            return f"You can no longer call the tool {name}."
        if isinstance(block, ToolChange) and isinstance(block.tool, DefinedTool):
            listed = name in self._known and self._known[name].listed
            self._known[name] = block.tool.definition.tool(listed=listed)
            self._declared.discard(name)
        if name not in self._known:
            return f"The tool {name} is not available."
        self._removed.discard(name)
        if name in self._declared:
            return f"You can now call the tool {name}."
        self._declared.add(name)
        return declaration(self._known[name])
