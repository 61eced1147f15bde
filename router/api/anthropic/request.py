"""A Messages request, and the task that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from router.api.anthropic.turns import Texts, Turn, joined, messages_of
from router.api.common.body import Body
from router.api.common.chat_request import MAX_TOOLS, ToolName, distinct_tools
from router.api.common.options import MAX_STOPS, CacheSalt, Probability, Stop, in_plain_terms
from router.types.conversation import Constraint, Conversation, Message, Tool, ToolChoice
from router.types.request import Task


def _own_tool(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "custom"):
        raise ValueError(f"this server has no {kind!r:.60} tool: give a name and an input_schema")
    return tool


class ToolParam(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    eager_input_streaming: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoiceParam(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    """The fields that make the prompt."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1)
    system: Texts = []
    tools: list[Annotated[ToolParam, BeforeValidator(_own_tool)]] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    # Off unless asked for: this API's clients expect their first block to be the answer.
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    cache_salt: CacheSalt | None = None

    def conversation(self) -> Conversation:
        messages = list(messages_of(self.messages))
        if len(messages) > 1 and messages[-1] == Message("assistant"):
            messages.pop()  # An empty prefill.
        if system := joined(self.system):
            messages.insert(0, Message("system", system))
        if messages[-1].tool_calls:
            raise RequestError(
                "messages ends with a tool_use block. Add a user turn with its tool_result.",
                "messages",
            )
        thinks, effort = self.thinking.type != "disabled", self.output_config.effort
        return Conversation(
            tuple(messages),
            distinct_tools(tool.tool() for tool in self.tools),
            thinking=thinks,
            template_kwargs={"reasoning_effort": effort} if thinks and effort else {},
            continues=messages[-1].role == "assistant",
        )

    def choice(self) -> ToolChoice:
        given = self.tool_choice
        parallel = not given.disable_parallel_tool_use
        if given.type == "auto" or given.type == "none":
            return ToolChoice(given.type, None, parallel)
        if not self.tools:
            message = "tool_choice asks for a call, but the request has no tools."
            raise RequestError(message, "tool_choice")
        if given.type == "any":
            return ToolChoice("required", None, parallel)
        if given.name not in {tool.name for tool in self.tools}:
            message = f"tool_choice.name must be one of the tools, and {given.name!r:.130} is not."
            raise RequestError(message, "tool_choice.name")
        return ToolChoice("required", given.name, parallel)


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS)
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=0, le=2**31 - 1)
    output_format: OutputFormat | None = None  # The older place of output_config.format.
    container: Any = None
    mcp_servers: Any = None

    def task(self) -> Task:
        for name in "container", "mcp_servers":
            if getattr(self, name):
                raise RequestError(f"{name} is not supported by this server. Leave it out.", name)
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return Task(
            (self.conversation(),),
            max_tokens=self.max_tokens,
            sampling=in_plain_terms(sampling),
            stop=tuple(self.stop_sequences),
            cache_salt=self.cache_salt,
            constraint=self._constraint(),
            tool_choice=self.choice(),
            stream_tool_arguments=self.stream and self._eager(),
        )

    def _constraint(self) -> Constraint | None:
        if wanted := self.output_config.format:
            return Constraint("json_schema", wanted.schema_, "output_config.format")
        if wanted := self.output_format:
            return Constraint("json_schema", wanted.schema_, "output_format")
        return None

    def _eager(self) -> bool | None:
        """The parser streams the arguments of every tool or of none."""
        wishes = {tool.eager_input_streaming for tool in self.tools} - {None}
        return all(wishes) if wishes else None
