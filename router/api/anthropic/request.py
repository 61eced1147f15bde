"""A Messages request, and the task that it stands for."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from cluster.errors import RequestError
from router.api.anthropic.blocks import Texts, Turn
from router.api.anthropic.tools import Declared, ToolParam, Toolset
from router.api.anthropic.turns import messages_of, omitted_from
from router.api.common.body import Body
from router.api.common.chat_request import thinking_of
from router.api.common.options import MAX_STOPS, CacheSalt, Probability, Stop, in_plain_terms
from router.api.common.tools import MAX_TOOLS, Hosted, chosen_tools
from router.api.common.unsupported import Harmless, RequestBody
from router.types.conversation import Constraint, Conversation, Message, ToolChoice, joined
from router.types.request import Task


class ToolChoiceParam(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: int | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(RequestBody):
    """The fields that make the prompt."""

    unsupported: ClassVar[Harmless] = {"container": ("", {}), "mcp_servers": ([],)}

    model: str | None = None
    messages: list[Turn] = Field(min_length=1)
    system: Texts = []
    tools: list[Declared] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    # Off unless asked for: this API's clients expect their first block to be the answer.
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    context_management: Any = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None

    def task(self) -> Task:
        conversation, choice = self._conversation(), self._choice()
        chosen_tools(conversation.tools, choice)
        omitted = [tool.type for tool in self.tools if isinstance(tool, Hosted)]
        omitted += ["budget_tokens"] * bool(self.thinking.budget_tokens)
        omitted += ["context_management"] * bool(self.context_management)
        return Task(
            (conversation,),
            tool_choice=choice,
            cache_salt=self.cache_salt,
            omitted=(*omitted, *omitted_from(self.messages)),
        )

    def _conversation(self) -> Conversation:
        toolset = Toolset(self.tools)
        messages = list(messages_of(self.messages, toolset))
        if len(messages) > 1 and messages[-1] == Message("assistant"):
            messages.pop()  # An empty prefill.
        if system := joined(block.text for block in self.system):
            messages.insert(0, Message("system", system))
        if messages[-1].tool_calls:
            raise RequestError(
                "messages ends with a tool_use block. Add a user turn with its tool_result.",
                "messages",
            )
        thinks = self.thinking.type != "disabled"
        effort = self.output_config.effort if thinks else None
        switched, kwargs = thinking_of(effort, self.chat_template_kwargs)
        return Conversation(
            tuple(messages),
            toolset.tools,
            thinking=thinks if switched is None else switched,
            template_kwargs=kwargs,
            continues=messages[-1].role == "assistant",
        )

    def _choice(self) -> ToolChoice:
        given = self.tool_choice
        parallel = not given.disable_parallel_tool_use
        if given.type == "auto" or given.type == "none":
            return ToolChoice(given.type, None, parallel)
        if given.type == "tool" and given.name is None:
            raise RequestError("tool_choice.name is required.", "tool_choice.name")
        return ToolChoice("required", given.name if given.type == "tool" else None, parallel)


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS)
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=0, le=2**31 - 1)
    output_format: OutputFormat | None = None  # The older place of output_config.format.

    def task(self) -> Task:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return replace(
            super().task(),
            max_tokens=self.max_tokens,
            sampling=in_plain_terms(sampling),
            stop=tuple(self.stop_sequences),
            constraint=self._constraint(),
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
        wishes = {t.eager_input_streaming for t in self.tools if isinstance(t, ToolParam)} - {None}
        return all(wishes) if wishes else None
