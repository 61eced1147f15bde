"""What chat, completions and the model list send, for the OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from router.api.common.openai_errors import OpenAIError


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class PromptLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None]


class Envelope(TypedDict):
    id: str
    created: int
    model: str
    usage: NotRequired[CompletionUsage | None]
    dropped_messages: NotRequired[int]
    replicas: NotRequired[list[str]]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CalledCustom(TypedDict):
    name: str
    input: str


class ChatToolCall(TypedDict):
    """In a stream, a piece of the call at `index`."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[CalledFunction]
    custom: NotRequired[CalledCustom]


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[ChatToolCall]
    function_call: CalledFunction


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]
    id: NotRequired[int]
    confidence: NotRequired[float]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class _ChatChoice(TypedDict):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None


class ChatChoice(_ChatChoice):
    message: AssistantMessage


class ChatChunkChoice(_ChatChoice):
    delta: AssistantMessage


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    token_ids: NotRequired[list[int]]
    confidence: NotRequired[list[float | None]]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    finish_reason: Literal["stop", "length"] | None


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    quantization: str | None
    context_length: int | None
    max_model_len: int | None  # The same, by vLLM's name.
    tasks: list[str]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


ChatEvent = ChatChunk | OpenAIError | Literal["[DONE]"]
CompletionEvent = Completion | OpenAIError | Literal["[DONE]"]
