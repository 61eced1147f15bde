"""A text generation request, and the task that it stands for."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, RootModel

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body
from router.api.common.options import CacheSalt, Penalty, Repetition, ResponseFormat, Stops
from router.types.conversation import Constraint
from router.types.request import MAX_SEQUENCES, Task

_WARPERS = {"temperature", "top_k", "top_p", "typical_p"}
_BIASES = {"repetition_penalty", "frequency_penalty", "watermark"}


class GrammarType(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def constraint(self) -> Constraint:
        return ResponseFormat(type=self.type, value=self.value).constraint("parameters.grammar")


class Parameters(Body):
    adapter_id: str | None = None
    best_of: int = Field(1, ge=1, le=MAX_SEQUENCES)
    cache_salt: CacheSalt | None = None
    decoder_input_details: bool = False
    details: bool = False
    do_sample: bool = False
    frequency_penalty: Penalty | None = None
    grammar: GrammarType | None = None
    max_new_tokens: int | None = Field(None, ge=1)
    repetition_penalty: Repetition | None = None
    return_full_text: bool = False
    seed: int | None = Field(None, ge=0)
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    temperature: float | None = Field(None, gt=0, le=100)
    top_k: int | None = Field(None, ge=1, le=2**31 - 1)
    top_n_tokens: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    top_p: float | None = Field(None, gt=0, le=1)
    truncate: int | None = Field(None, ge=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    watermark: bool | None = None

    @property
    def samples(self) -> bool:
        """Decoding is greedy, unless something is set that only sampling can honour."""
        return self.do_sample or bool(_WARPERS & self.model_fields_set)

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateRequest(Body):
    inputs: str = Field(min_length=1)
    parameters: Parameters = Parameters.model_validate({})
    cache_salt: CacheSalt | None = None

    def task(self, *, stream: bool) -> Task:
        self._check(stream)
        given = self.parameters
        sampling = given.model_dump(include=_WARPERS | _BIASES, exclude_none=True)
        return Task(
            prompts=(self.inputs,),
            # The details list those that lost too.
            n=given.best_of if given.wants_details else 1,
            best_of=given.best_of if given.best_of > 1 else None,
            max_tokens=given.max_new_tokens,
            sampling=sampling if given.samples else {**sampling, "temperature": 0.0},
            seed=given.seed,
            stop=tuple(given.stop),
            logprobs=given.top_n_tokens if stream or given.wants_details else None,
            every_token=True,
            echo=given.decoder_input_details,
            cache_salt=self.cache_salt or given.cache_salt,
            last_tokens=given.truncate,
            constraint=given.grammar.constraint() if given.grammar else None,
        )

    def _check(self, stream: bool) -> None:
        given = self.parameters
        if given.best_of > 1 and not given.samples:
            raise _refusal("best_of", "needs sampling, or all would be alike. Set do_sample.")
        if stream and given.best_of > 1:
            raise _refusal("best_of", "cannot be streamed: the best is known last.")
        if stream and given.decoder_input_details:
            raise _refusal("decoder_input_details", "cannot be streamed. Leave it out.")


class CompatGenerateRequest(GenerateRequest):
    stream: bool = False


class AnyTask(RootModel[dict[str, Any]]):
    """A body that is not yet known to be text generation or chat."""


def _refusal(name: str, reason: str) -> RequestError:
    return RequestError(f"parameters.{name} {reason}", f"parameters.{name}")
