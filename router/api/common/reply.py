"""The envelope round a reply, whole or streamed."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol

from router.api.common.openai_errors import describe
from router.api.common.sse import event
from router.pipelines.request_group import RequestGroup
from router.types.response import Choice, Delta, Token, Usage, collect

Json = dict[str, Any]


class ResponseFormatter(Protocol):
    """How one endpoint formats a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    envelope: Json  # More fields for the reply, and for each chunk.

    def whole(self, choice: Choice) -> Json: ...

    def beside(self, choices: list[Choice]) -> Json:
        """More fields for a whole reply."""

    def chunks(self, delta: Delta) -> Iterator[Json]: ...


async def whole_reply(generation: RequestGroup, formatter: ResponseFormatter, model: str) -> Json:
    head = _head(generation, formatter, formatter.whole_object, model)
    choices = await collect(generation)
    formatted = [
        {"index": index, **formatter.whole(choice)} for index, choice in enumerate(choices)
    ]
    return {**head, "choices": formatted, **formatter.beside(choices), **_summary(generation)}


async def streamed_reply(
    generation: RequestGroup,
    formatter: ResponseFormatter,
    model: str,
    include_usage: bool,
    describe: Callable[[Exception], tuple[int, object]] = describe,
) -> AsyncIterator[bytes]:
    head = _head(generation, formatter, formatter.chunk_object, model)
    if include_usage:
        head["usage"] = None
    try:
        async for delta in generation:
            choices = ({"index": delta.choice, **chunk} for chunk in formatter.chunks(delta))
            if data := b"".join([event({**head, "choices": [choice]}) for choice in choices]):
                yield data
    except Exception as error:
        generation.context.fail(error)
        # No finish reason and no [DONE]: a client must not take this for a whole answer.
        yield event(describe(error)[1])
        return
    if include_usage:
        yield event({**head, "choices": [], **_summary(generation)})
    yield b"data: [DONE]\n\n"


def logprob_of(token: Token) -> float | None:
    """JSON has no infinity, and OpenAI writes -9999 for a token that cannot occur."""
    return None if token.logprob is None else max(token.logprob, -9999.0)


def text_of_token(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")


def prompt_logprobs(choice: Choice | Delta) -> Json:
    """In vLLM's shape. The prompt's own token has a rank only if it is among the alternatives."""

    def by_id(token: Token) -> Json | None:
        ranked = [(None, token), *enumerate(token.alternatives, start=1)]
        entries = {
            str(each.id): {
                "logprob": logprob_of(each),
                "rank": rank,
                "decoded_token": text_of_token(each),
            }
            for rank, each in ranked
        }
        return None if token.logprob is None else entries

    return {"prompt_logprobs": list(map(by_id, choice.prompt))} if choice.prompt else {}


def _summary(generation: RequestGroup) -> Json:
    """The headers name only the replica where an answer began."""
    context = generation.context
    moved = (
        {"replicas": [origin.replica for origin in context.origins]} if context.failovers else {}
    )
    return {"usage": _usage(generation.usage), **moved}


def _head(generation: RequestGroup, formatter: ResponseFormatter, kind: str, model: str) -> Json:
    identifier = generation.context.response_id = f"{formatter.id_prefix}-{secrets.token_hex(12)}"
    head = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
    if generation.dropped_messages:
        head["dropped_messages"] = generation.dropped_messages
    return head | formatter.envelope


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
