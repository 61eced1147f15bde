"""The `options` of a request, and the part of a task that they stand for."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import AliasChoices, Field

from cluster.errors import RequestError
from router.api.common.options import Penalty, Probability, Repetition, Stops, in_plain_terms
from router.api.common.unsupported import Harmless, RequestBody
from router.types.request import Prompt, Task

_NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class SamplingOptions(RequestBody):
    """Under the field names of `Sampling`."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    tfs_z: Probability | None = None
    mirostat: int | None = Field(None, ge=0, le=2)
    mirostat_tau: float | None = Field(None, ge=0, le=100)
    mirostat_eta: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class ModelOptions(SamplingOptions):
    """Those that say how to load a model, such as `num_gpu`, change no answer and are ignored."""

    # These belong beside `options`.
    unsupported: ClassVar[Harmless] = {"format": ("",), "system": ("",), "think": ()}

    num_ctx: int = Field(0, ge=0)  # 0 is the model's own.
    # Below 0, the answer may fill the context.
    num_predict: int = Field(-1, validation_alias=AliasChoices("num_predict", "max_tokens"))
    seed: int = -1
    stop: Stops = []
    repeat_penalty: Repetition | None = None
    repeat_last_n: int = Field(-1, ge=-1)
    penalize_newline: bool = True

    def task(self, prompt: Prompt, defaults: Mapping[str, float], **specific: Any) -> Task:
        """`defaults` are the model's own for sampling."""
        return Task(
            (prompt,),
            max_tokens=None if self.num_predict < 0 else self.num_predict,
            context_length=self.num_ctx or None,
            sampling=self._sampling(defaults),
            seed=None if self.seed == -1 else self.seed,
            stop=tuple(self.stop),
            **specific,
        )

    def _sampling(self, defaults: Mapping[str, float]) -> dict[str, float]:
        given = self.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)
        if self.repeat_penalty is not None:
            given["repetition_penalty"] = self.repeat_penalty
        if self.repeat_last_n == 0:
            given |= _NO_PENALTY
        settings = {**_NO_PENALTY, **defaults, **given}
        if any(settings[name] != off for name, off in _NO_PENALTY.items()):
            self._check_penalty_scope()
        return in_plain_terms(given)

    def _check_penalty_scope(self) -> None:
        if self.repeat_last_n > 0:
            raise RequestError(
                "options.repeat_last_n must be -1 or 0: a penalty applies to the whole sequence, "
                "or not at all.",
                "options.repeat_last_n",
            )
        if not self.penalize_newline:
            raise RequestError(
                "options.penalize_newline must be true: a penalty applies to every token.",
                "options.penalize_newline",
            )
