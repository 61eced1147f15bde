"""A request for a response, and the task that it stands for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.chat_request import MAX_TOOLS, Function, distinct_tools, thinking_of
from router.api.common.options import Options
from router.api.responses.items import Items, messages_of
from router.store.tenant_responses import Json
from router.types.conversation import Constraint, Conversation, Message, Tool, ToolChoice
from router.types.request import Task

_LOGPROBS = "message.output_text.logprobs"
_SAMPLING = {"temperature", "top_p"}
_REPEATED = {
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
    "user",
}

MetadataKey = Annotated[str, Field(max_length=64)]
MetadataValue = Annotated[str, Field(max_length=512)]


class OfferedFunction(Function):
    type: Literal["function"] = "function"


class FunctionName(Body):
    type: Literal["function"] = "function"
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionName]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto"] | None = None  # The reasoning is given whole, and never summarized.


class ResponseRequest(Options):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "confidence": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
    }

    input: Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[OfferedFunction] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionName | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    stream_tool_arguments: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[MetadataKey, MetadataValue] = Field({}, max_length=16)
    user: str | None = None
    context_management: Any = None
    conversation: Any = None
    moderation: Any = None
    prompt: Any = None

    @field_validator("tools", mode="before")
    @classmethod
    def _functions_only(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
                raise ValueError(f"this server has function tools alone, not {tool['type']!r}")
        return tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(
                'expected "none", "auto", "required", a function by name, or allowed_tools'
            ) from None

    def task(self, items: list[Json]) -> Task:
        """`items` is the whole conversation, from its stored turns to this request's."""
        if self.background and not self.store:
            raise RequestError("A background response must be stored. Leave store on.", "store")
        messages = messages_of(items)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("input is required.", "input")
        tools, choice = self._tools()
        thinking, kwargs = thinking_of(self.reasoning.effort, self.chat_template_kwargs)
        task = self._task(
            (Conversation(tuple(messages), tools, thinking, kwargs),),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
            tool_choice=choice,
            stream_tool_arguments=self.stream and self.stream_tool_arguments,
            truncate_turns=self.truncation == "auto",
        )
        shape = self._shape()
        if shape and task.constraint:
            other = task.constraint.param
            raise RequestError(
                f"text.format and {other} both constrain the answer. Send one.", other
            )
        return replace(task, constraint=shape or task.constraint)

    def settings(self, model: str, sampling_defaults: Mapping[str, Any]) -> Json:
        """The fields that a response repeats."""
        sampling = {**sampling_defaults, **self.model_dump(include=_SAMPLING, exclude_none=True)}
        text = self.text.model_dump(by_alias=True, exclude_none=True)
        if self.text.format.type == "json_schema":
            text["format"].setdefault("name", "answer")
        return {
            **self.model_dump(include=_REPEATED),
            **{name: sampling.get(name, 1.0) for name in _SAMPLING},
            "model": model,
            "text": text,
        }

    def _tools(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        tools = distinct_tools(tool.tool() for tool in self.tools)
        names = {tool.name for tool in tools}
        given, parallel, allowed = self.tool_choice, self.parallel_tool_calls, names
        if isinstance(given, FunctionName):
            choice, named = ToolChoice("required", given.name, parallel), {given.name}
        elif isinstance(given, AllowedTools):
            choice = ToolChoice(given.mode, None, parallel)
            allowed = named = {tool.name for tool in given.tools}
        else:
            choice, named = ToolChoice(given, None, parallel), set()
        for name in sorted(named - names):
            message = f"tool_choice names {name[:200]!r}, which is not among the tools."
            raise RequestError(message, "tool_choice")
        if choice.mode == "required" and not allowed:
            raise RequestError("tool_choice asks for a call, but allows no tool.", "tool_choice")
        return tuple(tool for tool in tools if tool.name in allowed), choice

    def _shape(self) -> Constraint | None:
        wanted = self.text.format
        if wanted.type == "text":
            return None
        schema = wanted.schema_ if wanted.type == "json_schema" else {"type": "object"}
        if schema is None:
            raise RequestError("text.format.schema is required.", "text.format.schema")
        return Constraint("json_schema", schema, "text.format", bool(wanted.strict))
