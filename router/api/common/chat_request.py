"""A chat completion request, and the conversation that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.chat_tools import (
    CallInHistory,
    ChatTool,
    Choice,
    CustomTool,
    FunctionCall,
    GivenChoice,
)
from router.api.common.media_parts import MediaPart, media_part, pieces_of
from router.api.common.options import Options
from router.api.common.tools import MAX_TOOLS, Function, Hosted, chosen_tools, distinct_tools
from router.api.common.unsupported import Harmless
from router.formats.turns import paragraphs
from router.types.conversation import (
    Conversation,
    Message,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
    joined,
)
from router.types.request import Task

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def thinking_of(effort: str | None, kwargs: dict[str, Any]) -> tuple[bool | None, dict[str, Any]]:
    """Whether to think, and the template's arguments. A switch among those outranks the effort."""
    thinking = None if effort is None else effort != "none"
    if thinking:
        kwargs = {"reasoning_effort": effort, **kwargs}
    for switch in ("thinking", "enable_thinking"):
        if isinstance(kwargs.get(switch), bool):
            thinking = kwargs[switch]
    return thinking, kwargs


class ChatTextPart(Body):
    type: Literal["text"]
    text: str


class ThinkingPart(Body):
    """As gateways pass on Anthropic's and Mistral's reasoning."""

    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thinking: str | list[ChatTextPart] = Field(
        "", validation_alias=AliasChoices("thinking", "text")
    )

    @property
    def thought(self) -> str:
        given = self.thinking
        return given if isinstance(given, str) else joined(part.text for part in given)


def _parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("expected text, or a list of parts")
    return [content] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Any) -> str | ThinkingPart | MediaPart:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "thinking" | "reasoning" | "redacted_thinking"}:
            return ThinkingPart.model_validate(part)
        case {"type": str(kind)} if kind != "text":
            return media_part(part)
    raise ValueError('a part must look like {"type": "text", "text": "..."}')


_CONTENT = str | list[ChatTextPart | ThinkingPart | MediaPart]


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[str | ThinkingPart | MediaPart],
        BeforeValidator(_parts, json_schema_input_type=_CONTENT),
    ] = []
    refusal: str = ""
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[CallInHistory] = []
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

    def message(self, calls: list[ToolCall], answers: str | None) -> Message:
        thoughts = [part.thought for part in self.content if isinstance(part, ThinkingPart)]
        said = pieces_of(part for part in self.content if not isinstance(part, ThinkingPart))
        return Message(
            role=_ROLES[self.role],
            name=self.name,
            reasoning=self.reasoning or paragraphs(*thoughts),
            tool_calls=tuple(calls),
            tool_call_id=answers,
        ).of_parts(said or [self.refusal])


class ChatRequest(Options):
    unsupported: ClassVar[Harmless] = {"add_special_tokens": (False,)}

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool = True
    stream_tool_arguments: bool | None = None
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    function_call: GivenChoice = None
    reasoning_effort: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    documents: list[dict[str, str]] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    web_search_options: Any = None

    @property
    def text_tools(self) -> set[str]:
        return {tool.custom.name for tool in self.tools if isinstance(tool, CustomTool)}

    def task(self) -> Task:
        scored = self.logprobs or self.confidence
        if self.top_logprobs and not scored:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tools, choice = self._tools()
        omitted = [tool.type for tool in self.tools if isinstance(tool, Hosted)]
        omitted += ["web_search_options"] * (self.web_search_options is not None)
        return self._task(
            (self._conversation(tools),),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if scored else None,
            tool_choice=choice,
            # Free text is known only once its call is whole.
            stream_tool_arguments=self.stream
            and not self.text_tools
            and self.stream_tool_arguments,
            truncate_turns=self.truncation == "auto",
            omitted=tuple(omitted),
        )

    def _conversation(self, tools: tuple[Tool, ...]) -> Conversation:
        thinking, kwargs = thinking_of(self.reasoning_effort, self.chat_template_kwargs)
        messages, continues = self._messages(), self.continue_final_message
        if continues and (messages[-1].role != "assistant" or messages[-1].tool_calls):
            raise RequestError(
                "continue_final_message needs the last message to be the assistant's, "
                "with no tool calls.",
                "continue_final_message",
            )
        return Conversation(
            messages,
            tools,
            thinking,
            kwargs,
            continues,
            generation_prompt=self.add_generation_prompt,
            documents=tuple(self.documents),
        )

    def _messages(self) -> tuple[Message, ...]:
        messages = []
        # The older function calls have no ids: a result answers the call before it.
        last_function_call = None
        for position, given in enumerate(self.messages):
            calls = [call.call() for call in given.tool_calls]
            if function := given.function_call:
                last_function_call = f"call_{position}"
                calls.append(ToolCall(last_function_call, function.name, function.arguments))
            answers = last_function_call if given.role == "function" else given.tool_call_id
            messages.append(given.message(calls, answers))
        return tuple(messages)

    def _tools(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        if self.tools and self.functions:
            raise RequestError("Send tools or the older functions, not both.", "functions")
        declared = self.functions or self.tools
        tools = distinct_tools(tool.tool() for tool in declared if not isinstance(tool, Hosted))
        given = self.tool_choice or self.function_call or Choice(mode="auto")
        # The older form has room for one call in its reply.
        choice = ToolChoice(given.mode, given.name, self.parallel_tool_calls and not self.functions)
        param = "function_call" if self.function_call else "tool_choice"
        return chosen_tools(tools, choice, given.allowed, param), choice
