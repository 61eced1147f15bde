"""The requests of /api/chat and /api/generate, and the tasks that they stand for."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.chat_request import thinking_of
from router.api.common.chat_tools import FunctionCallInHistory, FunctionTool
from router.api.common.media_parts import base64_url
from router.api.common.options import CacheSalt
from router.api.common.tools import MAX_TOOLS, distinct_tools
from router.api.common.unsupported import Harmless, RequestBody
from router.api.ollama import history
from router.api.ollama.options import ModelOptions
from router.models.model import Model
from router.types.conversation import Attachment, Constraint, Conversation, Message, Role, Tool
from router.types.request import Prompt, Task

_OPTION_NAMES = {*ModelOptions.model_fields, "max_tokens"}
_ZERO_DURATION = re.compile(r"[-+]?(?:[0.]++[a-zµ]*+)++")
_UNSUPPORTED: Harmless = {
    "_debug_render_only": (False,),
    "max_completion_tokens": (),
    "reasoning_effort": (),
    "shift": (False,),
    "template": ("",),
    "tool_choice": ("auto",),
    # Of image generation.
    "width": (0,),
    "height": (0,),
    "steps": (0,),
}


class ModelRequest(RequestBody):
    """What every request that runs a model has."""

    model: str | None = None
    options: ModelOptions = ModelOptions.model_validate({})
    keep_alive: float | str | None = None
    cache_salt: CacheSalt | None = None

    @property
    def unloads(self) -> bool:
        return bool(_ZERO_DURATION.fullmatch(str(self.keep_alive)))


class AnswerRequest(ModelRequest):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, data: Any) -> Any:
        """Clients often put an option beside `options`, where it must not be lost."""
        if not isinstance(data, dict) or not isinstance(inner := data.get("options") or {}, dict):
            return data
        beside = {name: data[name] for name in _OPTION_NAMES & data.keys()}
        rest = {name: value for name, value in data.items() if name not in beside}
        return rest | {"options": beside | {k: v for k, v in inner.items() if v is not None}}

    def _task(self, model: Model, prompt: Prompt, *, truncate_turns: bool = False) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        schema = {"type": "object"} if self.format == "json" else self.format
        return self.options.task(
            prompt,
            model.metadata.sampling_defaults,
            constraint=None if schema == "" else Constraint("json_schema", schema, "format"),
            logprobs=self.top_logprobs if self.logprobs else None,
            cache_salt=self.cache_salt,
            truncate_turns=truncate_turns,
        )

    def _conversation(
        self, model: Model, messages: list[Message], tools: tuple[Tool, ...] = ()
    ) -> Conversation:
        if self.think and not model.chat_format.can_reason:
            # Clients know the case by Ollama's words for it, and ask again without `think`.
            raise RequestError(
                f"{model.config.name} does not support thinking. Leave think out.", "think"
            )
        effort = self.think if isinstance(self.think, str) else None
        switched, kwargs = thinking_of(effort, self.chat_template_kwargs)
        asked = None if self.think is None else bool(self.think)
        return Conversation(
            tuple(messages),
            tools,
            thinking=asked if switched is None else switched,
            template_kwargs=kwargs,
            continues=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )


def _illustrated(message: Message, images: list[str]) -> Message:
    """Ollama puts a message's images before its text."""
    attachments = (Attachment("image", base64_url(image)) for image in images)
    return message.holding([*attachments, message.content])


def _lower(role: Any) -> Any:
    if not isinstance(role, str):
        return role
    return "system" if role.lower() == "developer" else role.lower()


class OllamaMessage(Body):
    role: Annotated[Role, BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[FunctionCallInHistory] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        calls = tuple(call.call() for call in self.tool_calls)
        name, answers = self.tool_name or None, self.tool_call_id or None
        return _illustrated(
            Message(self.role, self.content, name, self.thinking, calls, answers), self.images
        )


class OllamaChatRequest(AnswerRequest):
    unsupported: ClassVar[Harmless] = {
        **_UNSUPPORTED,
        "context": ([],),
        "images": ([],),
        "prompt": ("",),
        "raw": (False,),
        "system": ("",),
    }

    messages: list[OllamaMessage] = []
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    truncate: bool = False

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def task(self, model: Model) -> Task:
        messages = [given.message() for given in self.messages]
        if len(messages) > 1 and messages[-1] == Message("assistant"):
            messages.pop()  # An empty prefill.
        tools = distinct_tools(tool.tool() for tool in self.tools)
        conversation = self._conversation(model, messages, tools)
        return self._task(model, conversation, truncate_turns=self.truncate)


class OllamaGenerateRequest(AnswerRequest):
    unsupported: ClassVar[Harmless] = {**_UNSUPPORTED, "messages": ([],), "tools": ([],)}

    prompt: str = ""
    system: str = ""
    images: list[str] = []
    context: list[Annotated[int, Field(ge=0, le=history.MAX_NUMBER)]] = []
    raw: bool = False
    truncate: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)

    def task(self, model: Model) -> Task:
        if self.raw or model.format is None:
            model.check_generates()
            self._check_plain("raw is true" if self.raw else "the model has no chat template")
            return self._task(model, self.prompt)
        messages = history.unpacked(self.context)
        if self.system:
            turns = (message for message in messages if message.role != "system")
            messages = [Message("system", self.system), *turns]
        messages.append(_illustrated(Message("user", self.prompt), self.images))
        return self._task(model, self._conversation(model, messages), truncate_turns=self.truncate)

    def _check_plain(self, why: str) -> None:
        for name in "system", "context", "images", "think", "truncate", "chat_template_kwargs":
            if getattr(self, name):
                raise RequestError(f"{name} needs a chat template, and {why}.", name)
