"""A chat completion request, and the conversation that it stands for."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.media_parts import MediaPart, media_part
from router.api.common.options import Options
from router.types.conversation import Conversation, Message, Role, Tool, ToolCall, ToolChoice
from router.types.request import Task

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def distinct_tools(offered: Iterable[Tool]) -> tuple[Tool, ...]:
    tools = tuple(offered)
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise RequestError(f"Two tools are called {name!r}.", "tools")
    return tools


def thinking_of(effort: str | None, kwargs: dict[str, Any]) -> tuple[bool | None, dict[str, Any]]:
    """Whether to think, and the template's arguments. A switch among those outranks the effort."""
    thinking = None if effort is None else effort != "none"
    if thinking:
        kwargs = {"reasoning_effort": effort, **kwargs}
    for switch in ("thinking", "enable_thinking"):
        if isinstance(kwargs.get(switch), bool):
            thinking = kwargs[switch]
    return thinking, kwargs


def _parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("expected text, or a list of parts")
    return [content] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Any) -> str | MediaPart:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            return media_part(part)
    raise ValueError('a part must look like {"type": "text", "text": "..."}')


def _json_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def _choice(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required":
            return {"mode": value}
        case {"function": {"name": name}} | {"name": name}:
            return {"mode": "required", "name": name}
    raise ValueError('expected "none", "auto", "required" or a function by name')


class ChatTextPart(Body):
    type: Literal["text"]
    text: str


class Named(Body):
    name: str


class NamedFunction(Body):
    function: Named


# The forms on the wire, for the OpenAPI document.
_CHOICES = Literal["none", "auto", "required"] | NamedFunction | Named
_CONTENT = str | list[ChatTextPart | MediaPart]


class FunctionCall(Body):
    name: str
    arguments: Annotated[str, BeforeValidator(_json_text)] = ""


class CallInHistory(Body):
    id: str = ""
    function: FunctionCall


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[str | MediaPart], BeforeValidator(_parts, json_schema_input_type=_CONTENT)
    ] = []
    refusal: str = ""
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[CallInHistory] = []
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class Choice(Body):
    mode: Literal["none", "auto", "required"]
    name: str | None = None


GivenChoice = Annotated[Choice | None, BeforeValidator(_choice, json_schema_input_type=_CHOICES)]


class ChatRequest(Options):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "modalities": (["text"],),
        "store": (False,),
        "web_search_options": (),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool = True
    stream_tool_arguments: bool | None = None
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    function_call: GivenChoice = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    audio: Any = None
    modalities: Any = None
    store: Any = None
    web_search_options: Any = None

    def task(self) -> Task:
        scored = self.logprobs or self.confidence
        if self.top_logprobs and not scored:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        conversation = self.conversation()
        return self._task(
            (conversation,),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if scored else None,
            tool_choice=self._tool_choice(conversation.tools),
            stream_tool_arguments=self.stream and self.stream_tool_arguments,
            truncate_turns=self.truncation == "auto",
        )

    def conversation(self) -> Conversation:
        thinking, kwargs = thinking_of(self.reasoning_effort, self.chat_template_kwargs)
        messages, continues = self._messages(), self.continue_final_message
        if continues and (messages[-1].role != "assistant" or messages[-1].tool_calls):
            raise RequestError(
                "continue_final_message needs the last message to be the assistant's, "
                "with no tool calls.",
                "continue_final_message",
            )
        return Conversation(messages, self._tools(), thinking, kwargs, continues)

    def _messages(self) -> tuple[Message, ...]:
        messages = []
        # The older function calls have no ids: a result answers the call before it.
        last_function_call = None
        for position, given in enumerate(self.messages):
            calls = [
                ToolCall(c.id, c.function.name, c.function.arguments) for c in given.tool_calls
            ]
            if function := given.function_call:
                last_function_call = f"call_{position}"
                calls.append(ToolCall(last_function_call, function.name, function.arguments))
            message = Message(
                role=_ROLES[given.role],
                name=given.name,
                reasoning=given.reasoning,
                tool_calls=tuple(calls),
                tool_call_id=last_function_call if given.role == "function" else given.tool_call_id,
            )
            pieces = [p if isinstance(p, str) else p.attachment() for p in given.content if p]
            messages.append(message.holding(pieces or [given.refusal]))
        return tuple(messages)

    def _tools(self) -> tuple[Tool, ...]:
        if self.tools and self.functions:
            raise RequestError("Send tools or the older functions, not both.", "functions")
        functions = self.functions or [tool.function for tool in self.tools]
        return distinct_tools(function.tool() for function in functions)

    def _tool_choice(self, tools: tuple[Tool, ...]) -> ToolChoice:
        given = self.tool_choice or self.function_call or Choice(mode="auto")
        param = "function_call" if self.function_call else "tool_choice"
        if given.mode == "required" and not tools:
            raise RequestError(f"{param} asks for a call, but the request has no tools.", param)
        if given.name is not None and given.name not in {tool.name for tool in tools}:
            raise RequestError(
                f"{param} names {given.name!r}, which is not among the tools.", param
            )
        # The older form has room for one call in its reply.
        return ToolChoice(given.mode, given.name, self.parallel_tool_calls and not self.functions)
