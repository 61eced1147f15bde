"""What an inspection sends, for the OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from router.api.common.openai_errors import OpenAIError
from router.types.response import FinishReason

_Numbers = list[float | None]


class NamedToken(TypedDict):
    id: int
    text: str


class RankedToken(NamedToken):
    value: float | None


class InspectedToken(NamedToken):
    terminated: bool
    logits: NotRequired[_Numbers | list[RankedToken]]
    scores: NotRequired[_Numbers | list[RankedToken]]
    score: NotRequired[float | None]
    confidence: NotRequired[float | None]
    random: NotRequired[float | None]
    loss: NotRequired[float | None]
    attention: NotRequired[list[list[_Numbers]]]
    hidden_states: NotRequired[list[_Numbers | list[RankedToken] | dict[str, _Numbers]]]


class InspectionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Inspected(TypedDict):
    """In a stream, the first event has what comes before `tokens`, and the last what follows."""

    model: NotRequired[str]
    seed: NotRequired[int]
    dropped_messages: NotRequired[int]
    prompt: NotRequired[list[NamedToken]]
    tokens: list[InspectedToken]
    mean_loss: NotRequired[float | None]
    perplexity: NotRequired[float | None]
    finish_reason: NotRequired[FinishReason]
    usage: NotRequired[InspectionUsage]


InspectEvent = Inspected | OpenAIError | Literal["[DONE]"]
