"""A request for a response, and the task that it stands for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.chat_request import thinking_of
from router.api.common.options import Options
from router.api.common.tools import Hosted, chosen_tools, distinct_tools
from router.api.common.unsupported import Harmless
from router.api.responses.items import Items, ReasoningItem
from router.api.responses.messages import messages_of
from router.api.responses.tools import Offered, Tools, loaded_by, offered_by, qualified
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
    "top_logprobs",
    "truncation",
    "user",
}

MetadataKey = Annotated[str, Field(max_length=64)]
MetadataValue = Annotated[str, Field(max_length=512)]


class ToolByName(Body):
    type: Literal["function", "custom"] = "function"
    name: str
    namespace: str | None = Field(None, exclude_if=lambda name: name is None)


class AllowedTool(Body):
    """One with no name, such as a hosted tool, goes by its type."""

    type: str = "function"
    name: str | None = Field(None, exclude_if=lambda name: name is None)
    namespace: str | None = Field(None, exclude_if=lambda name: name is None)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"  # A hint, which open models do not take.


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # The reasoning is given whole, and never summarized.
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponseRequest(Options):
    unsupported: ClassVar[Harmless] = {
        "confidence": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "prompt_logprobs": (),
    }

    input: Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: int | None = Field(
        None,
        ge=1,
        lt=2**63,
        validation_alias=AliasChoices("max_output_tokens", "max_completion_tokens", "max_tokens"),
    )
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | ToolByName | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    stream_tool_arguments: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[MetadataKey, MetadataValue] = Field({}, max_length=16)
    user: str | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(
                'expected "none", "auto", "required", a tool by name, or allowed_tools'
            ) from None

    def task(self, items: list[Json]) -> tuple[Task, dict[str, Offered]]:
        """`items` is the whole conversation, from its stored turns to this request's.

        With the task come its tools, by which the model's calls are named for the client.
        """
        if self.background and not self.store:
            raise RequestError("A background response must be stored. Leave store on.", "store")
        messages = messages_of(items)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("input is required.", "input")
        offered = self._offered(items)
        tools, choice = self._tools(offered)
        # Any other call's input is known only once the call is whole.
        streams = self.stream and all(each.kind == "function_call" for each in offered.values())
        thinking, kwargs = thinking_of(self.reasoning.effort, self.chat_template_kwargs)
        task = self._task(
            (Conversation(tuple(messages), tools, thinking, kwargs),),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
            tool_choice=choice,
            stream_tool_arguments=streams and self.stream_tool_arguments,
            truncate_turns=self.truncation == "auto",
            omitted=self._omitted(),
        )
        shape = self._shape()
        if shape and task.constraint:
            other = task.constraint.param
            raise RequestError(
                f"text.format and {other} both constrain the answer. Send one.", other
            )
        return replace(task, constraint=shape or task.constraint), offered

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
            "tools": [tool.model_dump() for tool in self.tools if not isinstance(tool, Hosted)],
            "text": text,
        }

    def _offered(self, items: list[Json]) -> dict[str, Offered]:
        """By the model's names for them. One that is loaded again takes its latest form."""
        declared = offered_by(self.tools)
        distinct_tools(each.tool for each in declared)
        named = {each.tool.name: each for each in declared}
        loaded = {each.tool.name: each for item in items for each in loaded_by(item)}
        return named | {name: each for name, each in loaded.items() if name not in named}

    def _tools(self, offered: dict[str, Offered]) -> tuple[tuple[Tool, ...], ToolChoice]:
        given, parallel, allowed = self.tool_choice, self.parallel_tool_calls, None
        if isinstance(given, ToolByName):
            choice = ToolChoice("required", _meant(given, offered)[0], parallel)
        elif isinstance(given, AllowedTools):
            choice = ToolChoice(given.mode, None, parallel)
            allowed = {name for tool in given.tools for name in _meant(tool, offered)}
        else:
            choice = ToolChoice(given, None, parallel)
        tools = tuple(each.tool for each in offered.values())
        return chosen_tools(tools, choice, allowed), choice

    def _omitted(self) -> tuple[str, ...]:
        hosted = (each.type for each in (*self.tools, *self.input) if isinstance(each, Hosted))
        sealed = any(isinstance(item, ReasoningItem) and item.is_unreadable for item in self.input)
        return (*hosted, *["encrypted_content"] * sealed)

    def _shape(self) -> Constraint | None:
        wanted = self.text.format
        if wanted.type == "text":
            return None
        schema = wanted.schema_ if wanted.type == "json_schema" else {"type": "object"}
        if schema is None:
            raise RequestError("text.format.schema is required.", "text.format.schema")
        return Constraint("json_schema", schema, "text.format", bool(wanted.strict))


def _meant(wanted: ToolByName | AllowedTool, offered: dict[str, Offered]) -> list[str]:
    """The model's names for what a choice names. A namespace's tool may go by its own name."""
    if wanted.name is None:
        return [wanted.type] if wanted.type in offered else []
    if (name := qualified(wanted.namespace, wanted.name)) in offered:
        return [name]
    field = "namespace" if wanted.type == "namespace" else "name"
    members = [known for known, each in offered.items() if getattr(each, field) == name]
    return members if members and (field == "namespace" or len(members) == 1) else [name]
