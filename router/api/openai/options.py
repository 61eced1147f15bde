"""The fields that chat completions and completions share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from router.api.body import Body
from router.conversation import Constraint
from router.task import MAX_SEQUENCES, Prompt, Task

MAX_STOPS = 32
MAX_STOP_LENGTH = 1024

_SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class JsonSchemaFormat(Body):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is None and self.type == "json_schema":
            param = "response_format.json_schema.schema"
            raise RequestError(f"{param} is required.", param)
        return {"type": "object"} if schema is None else schema


class StructuredOutputs(Body):
    """vLLM's spelling of the constraints."""

    json_: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None


class StreamOptions(Body):
    include_usage: bool = False


class Options(Body):
    # Fields of the API that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=MAX_STOPS)] = []
    seed: int | None = None
    ignore_eos: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    min_p: Probability | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def _task(self, prompts: tuple[Prompt, ...], **specific: Any) -> Task:
        for name, harmless in self.unsupported.items():
            if getattr(self, name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported by this server. Leave it out.", name)
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise RequestError(f"Prompts times n must not exceed {MAX_SEQUENCES}.", "n")
        return Task(
            prompts=prompts,
            n=self.n,
            sampling=self._sampling(),
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            constraint=self._constraint(),
            **specific,
        )

    def _sampling(self) -> dict[str, float]:
        sampling = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_k == -1:  # Another way to say "off".
            sampling["top_k"] = 0
        if self.top_p == 0:  # The smallest nucleus is the likeliest token alone.
            sampling |= {"top_p": 1.0, "top_k": 1}
        return sampling

    def _constraint(self) -> Constraint | None:
        nested, prefix = self.structured_outputs, "structured_outputs"
        if nested.structural_tag is not None:
            param = f"{prefix}.structural_tag"
            raise RequestError(f"{param} is not supported. Use a Lark grammar.", param)
        any_object = {"type": "object"} if nested.json_object else None
        offered = (
            Constraint("json_schema", self.response_format.wanted_schema(), "response_format"),
            Constraint("regex", self.regex, "regex"),
            Constraint("choice", self.choice, "choice"),
            Constraint("grammar", self.grammar, "grammar"),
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
