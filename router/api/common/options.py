"""The fields that chat completions and completions share."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, RootModel

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.body import Body, parse_body
from router.api.common.unsupported import RequestBody
from router.types.conversation import Constraint
from router.types.request import MAX_SEQUENCES, Prompt, Task

MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_STREAM_INTERVAL = 256

_SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "typical_p",
    "tfs_z",
    "mirostat",
    "mirostat_tau",
    "mirostat_eta",
    "watermark",
}

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
# An empty one, as from a gateway's unset variable, would put all its users in one cache.
CacheSalt = Annotated[str, Field(min_length=1)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_StopList = Annotated[list[Stop], Field(max_length=MAX_STOPS)]
Stops = Annotated[_StopList, BeforeValidator(_listed, json_schema_input_type=Stop | _StopList)]


def _parsed(schema: Any) -> Any:
    """Several clients send a schema as text."""
    if isinstance(schema, str):
        with suppress(RequestError):
            return parse_body(schema.encode(), RootModel[Any]).root
    return schema


JsonSchema = Annotated[
    dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)
]


def in_plain_terms(sampling: dict[str, float]) -> dict[str, float]:
    """Without the two values that APIs allow and engines do not."""
    if sampling.get("top_p") == 0:  # The smallest nucleus is the likeliest token alone.
        return sampling | {"top_p": 1.0, "top_k": 1}
    return sampling | {"top_k": 0} if sampling.get("top_k") == -1 else sampling


class JsonSchemaFormat(Body):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    """OpenAI's spelling, and TGI's, which has a `value` and also the types json and regex."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    value: Any = None
    json_schema: JsonSchemaFormat | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def constraint(self, param: str) -> Constraint:
        if self.type != "regex":
            strict = self.json_schema is None or bool(self.json_schema.strict)
            return Constraint("json_schema", self._schema(param), param, strict)
        if not isinstance(self.value, str):
            raise RequestError(f"{param}.value must be a regular expression.", f"{param}.value")
        return Constraint("regex", self.value, param)

    def _schema(self, param: str) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.value is not None or self.type == "json":
            return self._schema_in_value(f"{param}.value")
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is None and self.type == "json_schema":
            param += ".json_schema.schema"
            raise RequestError(f"{param} is required.", param)
        return {"type": "object"} if schema is None else schema

    def _schema_in_value(self, param: str) -> dict[str, Any]:
        schema = _parsed(self.value)
        if isinstance(schema, dict) and self.type == "json_schema":
            schema = schema.get("schema", schema)
        if not isinstance(schema, dict):
            raise RequestError(f"{param} must be a JSON schema, as an object or as text.", param)
        return schema


class StructuredOutputs(Body):
    """vLLM's spelling of the constraints."""

    json_: JsonSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: Any = None


class StreamOptions(Body):
    include_usage: bool = False


class Options(RequestBody):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_interval: int | None = Field(None, ge=1, le=MAX_STREAM_INTERVAL)
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    n_predict: int | None = Field(None, ge=-1)  # llama-server's limit, where -1 is none.
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=1024)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    seed: int | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_prompt: bool = True
    cache_salt: CacheSalt | None = None
    confidence: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    min_p: Probability | None = None
    typical_p: Probability | None = None
    tfs_z: Probability | None = None
    mirostat: int | None = Field(
        None, ge=0, le=2, validation_alias=AliasChoices("mirostat", "mirostat_mode")
    )
    mirostat_tau: float | None = Field(None, ge=0, le=100)
    mirostat_eta: Probability | None = None
    watermark: bool | None = None
    repetition_penalty: Repetition | None = None
    repeat_penalty: Repetition | None = None  # llama.cpp's spelling.
    repeat_last_n: int = -1
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    ebnf: str | None = None
    json_schema: JsonSchema | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def _task(
        self,
        prompts: tuple[Prompt, ...],
        logprobs: int | None = None,
        max_tokens: int | None = None,
        **specific: Any,
    ) -> Task:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if self.n_predict is not None and self.n_predict >= 0:
            max_tokens = self.n_predict
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise RequestError(f"Prompts times n must not exceed {MAX_SEQUENCES}.", "n")
        return Task(
            prompts=prompts,
            n=self.n,
            max_tokens=max_tokens,
            sampling=self._sampling(),
            logit_bias=self.logit_bias,
            seed=None if self.seed == -1 else self.seed,  # As on vLLM and llama-server.
            stop=tuple(self.stop),
            stop_ids=tuple(self.stop_token_ids),
            prompt_logprobs=self.prompt_logprobs,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_prompt=self.cache_prompt,
            cache_salt=self.cache_salt,
            logprobs=0 if logprobs is None and self.confidence else logprobs,
            confidence=self.confidence,
            tokens_per_delta=self.stream_interval if self.stream else None,
            constraint=self._constraint(),
            **specific,
        )

    def _sampling(self) -> dict[str, float]:
        sampling = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                message = "repeat_penalty is another name for repetition_penalty. Send one."
                raise RequestError(message, "repeat_penalty")
            sampling["repetition_penalty"] = self.repeat_penalty
        if self.repeat_last_n != -1 and sampling.get("repetition_penalty", 1) != 1:
            message = "repeat_last_n must be -1: the penalty applies to the whole sequence."
            raise RequestError(message, "repeat_last_n")
        return in_plain_terms(sampling)

    def _constraint(self) -> Constraint | None:
        nested, prefix = self.structured_outputs, "structured_outputs"
        for name in "structural_tag", "whitespace_pattern", "disable_additional_properties":
            if getattr(nested, name) not in (None, False):
                param = f"{prefix}.{name}"
                raise RequestError(f"{param} is not supported. Use a schema or a grammar.", param)
        any_object = {"type": "object"} if nested.json_object else None
        offered = (
            self.response_format.constraint("response_format"),
            Constraint("regex", self.regex, "regex"),
            Constraint("choice", self.choice, "choice"),
            Constraint("grammar", self.grammar or None, "grammar"),
            Constraint("grammar", self.ebnf or None, "ebnf"),
            Constraint("json_schema", self.json_schema, "json_schema"),
            Constraint("json_schema", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
            Constraint("json_schema", nested.json_, f"{prefix}.json"),
            Constraint("json_schema", any_object, f"{prefix}.json_object"),
            Constraint("regex", nested.regex, f"{prefix}.regex"),
            Constraint("choice", nested.choice, f"{prefix}.choice"),
            Constraint("grammar", nested.grammar, f"{prefix}.grammar"),
        )
        given = [constraint for constraint in offered if constraint.value is not None]
        if len(given) > 1:
            first, second = given[0].param, given[1].param
            raise RequestError(f"{first} and {second} both constrain the answer. Send one.", second)
        return given[0] if given else None
