"""The tools of a Responses request, and the names by which the model knows them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from router.api.common.body import Body, by_type
from router.api.common.tools import (
    MAX_TOOLS,
    OPENAI_HOSTED,
    Function,
    Hosted,
    TextGrammar,
    ToolName,
    text_of_arguments,
    text_tool,
)
from router.formats.turns import paragraphs
from router.store.tenant_responses import Json
from router.types.conversation import Tool

TOOL_SEARCH = "tool_search"

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]


@dataclass(frozen=True, slots=True)
class Offered:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    kind: CallKind
    name: str
    namespace: str | None = None

    def call_fields(self, arguments: str) -> Json:
        """Those of its call's item. Empty `arguments` give the item as it begins."""
        if self.kind == "tool_search_call":
            query: Any = arguments or {}
            with suppress(ValueError):
                query = from_json(arguments)
            return {"execution": "client", "arguments": query}
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.kind == "custom_tool_call":
            return named | {"input": text_of_arguments(arguments)}
        return named | {"arguments": arguments}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class OfferedFunction(Function):
    type: Literal["function"] = "function"

    def offered(self) -> Iterator[Offered]:
        yield Offered(self.tool(), "function_call", self.name)


class FreeText(Body):
    type: Literal["text"]


class GrammarFormat(TextGrammar):
    type: Literal["grammar"]


class OfferedCustom(Body):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: FreeText | GrammarFormat = Field(FreeText(type="text"), discriminator="type")

    def offered(self) -> Iterator[Offered]:
        grammar = self.format if isinstance(self.format, GrammarFormat) else None
        yield Offered(
            text_tool(self.name, self.description, grammar), "custom_tool_call", self.name
        )


_PLAIN: dict[str, type[Body]] = {"function": OfferedFunction, "custom": OfferedCustom}


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[
        Annotated[
            OfferedFunction | OfferedCustom,
            by_type(_PLAIN, "function and custom tools here", default="function"),
        ]
    ] = Field(max_length=MAX_TOOLS)

    def offered(self) -> Iterator[Offered]:
        # Templates have no place for a group, so its first tool carries its description.
        about = (
            self.description and f"About the {qualified(self.name, '*')} tools: {self.description}"
        )
        for member in (each for tool in self.tools for each in tool.offered()):
            description, about = paragraphs(member.tool.description or "", about), ""
            tool = replace(
                member.tool, name=qualified(self.name, member.name), description=description or None
            )
            yield replace(member, tool=tool, namespace=self.name)


class ToolSearch(Body):
    """The client looks tools up. A search on the server is not needed, as all are then listed."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def offered(self) -> Iterator[Offered]:
        if self.execution == "client":
            tool = Tool(TOOL_SEARCH, self.description, self.parameters)
            yield Offered(tool, "tool_search_call", TOOL_SEARCH)


Declared = Annotated[
    OfferedFunction | OfferedCustom | Namespace | ToolSearch | Hosted,
    by_type(
        {**_PLAIN, "namespace": Namespace, TOOL_SEARCH: ToolSearch, OPENAI_HOSTED: Hosted},
        "function, custom, namespace and tool_search tools",
        default="function",
    ),
]
Tools = Annotated[list[Declared], Field(max_length=MAX_TOOLS)]

_STORED_TOOLS: TypeAdapter[list[Declared]] = TypeAdapter(Tools)


def offered_by(tools: Iterable[Declared]) -> list[Offered]:
    return [each for tool in tools if not isinstance(tool, Hosted) for each in tool.offered()]


def loaded_by(item: Json) -> list[Offered]:
    """The tools that an item adds in mid-conversation."""
    if item["type"] not in ("tool_search_output", "additional_tools"):
        return []
    found = offered_by(_STORED_TOOLS.validate_python(item["tools"]))
    return [replace(each, tool=replace(each.tool, listed=False)) for each in found]
