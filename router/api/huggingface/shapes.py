"""What the routes reply with, named after TGI's OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from router.api.common.openai_shapes import AssistantMessage, ChatLogprobs, Envelope
from router.api.huggingface.errors import TgiError

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class GeneratedToken(PrefillToken):
    special: bool


class SequenceDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[list[list[GeneratedToken]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: list[BestOfSequence] | None


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: GeneratedToken
    top_tokens: NotRequired[list[GeneratedToken]]
    generated_text: str | None
    details: StreamDetails | None


StreamEvent = StreamResponse | TgiError


class _TgiChoice(TypedDict):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class TgiChatChoice(_TgiChoice):
    message: AssistantMessage


class TgiChatChunkChoice(_TgiChoice):
    delta: AssistantMessage


class TgiChatCompletion(Envelope):
    system_fingerprint: str
    choices: list[TgiChatChoice]


class TgiChatChunk(Envelope):
    system_fingerprint: str
    choices: list[TgiChatChunkChoice]


class SimpleToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
