"""The text completion request and its reply."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS
from router.api.common.options import Options
from router.api.common.prompts import RawPrompts
from router.api.common.reply import Json, logprob_of, prompt_logprobs, text_of_token
from router.api.common.unsupported import Harmless
from router.formats.events import Content
from router.types.request import MAX_SEQUENCES, Task
from router.types.response import Choice, Delta, Token, text_of


class CompletionRequest(Options):
    unsupported: ClassVar[Harmless] = {"add_special_tokens": (True,)}

    prompt: RawPrompts
    max_tokens: int = Field(16, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int = Field(1, ge=1)
    truncate_prompt_tokens: int | None = Field(None, ge=1)

    def task(self) -> Task:
        return self._task(
            self.prompt,
            best_of=self._best_of(),
            max_tokens=None
            if self.n_predict == -1
            else self.max_completion_tokens or self.max_tokens,
            logprobs=self.logprobs,
            echo=self.echo,
            last_tokens=self.truncate_prompt_tokens,
        )

    def _best_of(self) -> int | None:
        if self.best_of in (1, self.n):
            return None
        if self.best_of < self.n:
            raise RequestError("best_of must be at least n.", "best_of")
        if self.stream:
            raise RequestError("best_of cannot be streamed: the best is known last.", "best_of")
        if len(self.prompt) * self.best_of > MAX_SEQUENCES:
            raise RequestError(f"Prompts times best_of must not exceed {MAX_SEQUENCES}.", "best_of")
        return self.best_of


class CompletionFormatter:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    envelope: Json = {}

    def __init__(self, request: CompletionRequest) -> None:
        self._with_logprobs = request.logprobs is not None or request.confidence
        self._with_confidence = request.confidence

    def whole(self, choice: Choice | Delta) -> Json:
        return {
            "text": text_of(choice.parts, Content),
            "logprobs": self._logprobs(choice.tokens) if self._with_logprobs else None,
            "finish_reason": choice.finish,
            **prompt_logprobs(choice),
        }

    def beside(self, choices: list[Choice]) -> Json:
        return {}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.parts or delta.tokens or delta.finish:
            yield self.whole(delta)

    def _logprobs(self, tokens: list[Token]) -> Json:
        logprobs: Json = {
            "tokens": [text_of_token(token) for token in tokens],
            "token_logprobs": [logprob_of(token) for token in tokens],
            "top_logprobs": [_alternatives(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }
        if self._with_confidence:
            logprobs["token_ids"] = [token.id for token in tokens]
            logprobs["confidence"] = [token.confidence for token in tokens]
        return logprobs


def _alternatives(token: Token) -> Json | None:
    if token.logprob is None:
        return None
    return {text_of_token(other): logprob_of(other) for other in (*token.alternatives, token)}
