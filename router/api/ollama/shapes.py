"""The replies of Ollama's API. Durations are in nanoseconds."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict


class TokenLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class Logprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class Ending(TypedDict, total=False):
    """What only an answer's last line has."""

    done_reason: Literal["stop", "length", "load"]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class Envelope(Ending):
    model: str
    created_at: str
    done: bool
    logprobs: NotRequired[list[Logprob]]


class CalledFunction(TypedDict):
    index: int
    name: str
    arguments: dict[str, Any]


class Call(TypedDict):
    id: str
    function: CalledFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class ChatReply(Envelope):
    message: AssistantMessage


class GenerateReply(Envelope):
    response: str
    thinking: NotRequired[str]
    context: NotRequired[list[int]]


class EmbedReply(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    prompt_eval_count: int


class SingleEmbedding(TypedDict):
    embedding: list[float]


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: ModelDetails
    capabilities: list[str]
    context_length: NotRequired[int]


class ModelListing(TypedDict):
    models: list[ListedModel]


class ShownModel(TypedDict):
    modified_at: str
    parameters: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]


class Version(TypedDict):
    version: str
    tokenyard: str
