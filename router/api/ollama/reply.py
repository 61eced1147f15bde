"""Formats an answer as Ollama does, whole or as lines of JSON."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import cast

from pydantic_core import to_json

from router.api.common.reply import logprob_of, text_of_token
from router.api.common.sse import EventStream
from router.api.common.tools import arguments_as_object
from router.api.ollama import history, shapes
from router.api.ollama.errors import describe
from router.formats.events import Content, Reasoning
from router.pipelines.request_group import RequestGroup
from router.types.conversation import Conversation, Message
from router.types.request import Prompt
from router.types.response import Choice, Delta, Part, Token, calls_of, collect, text_of

NDJSON = "application/x-ndjson"


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide a count by it."""
    return max(1, round(seconds * 1e9))


def _line(data: object) -> bytes:
    # The official client splits a stream at every Unicode line break, so those travel escaped.
    return to_json(data, ensure_ascii=True, inf_nan_mode="null") + b"\n"


class Formatter(ABC):
    """A stream's lines and a whole reply have one shape."""

    def __init__(self, model: str) -> None:
        self._model = model

    def loaded(self) -> shapes.Envelope:
        return self._reply(self._envelope({"done_reason": "load"}), [])

    async def whole(self, generation: RequestGroup) -> shapes.Envelope:
        (choice,) = await collect(generation)
        return self._piece(choice, generation)

    async def lines(self, generation: RequestGroup) -> AsyncIterator[bytes]:
        try:
            async for delta in generation:
                if delta.parts or delta.tokens or delta.finish:
                    yield _line(self._piece(delta, generation))
        except Exception as error:
            generation.context.fail(error)
            # No line with `done: true`: a client must not take this for a whole answer.
            yield _line(describe(error)[1])

    def stream(
        self, lines: AsyncIterator[bytes], resources: AsyncExitStack, headers: Mapping[str, str]
    ) -> EventStream:
        """Clients parse every line, so what fills a silence is a piece with no text."""
        empty = _line(self._reply(self._envelope({}), []))
        return EventStream(lines, resources, headers, media_type=NDJSON, keep_alive=empty)

    @abstractmethod
    def _reply(self, envelope: shapes.Envelope, parts: Sequence[Part]) -> shapes.Envelope: ...

    def _piece(self, piece: Choice | Delta, generation: RequestGroup) -> shapes.Envelope:
        envelope = self._envelope(_ending(piece, generation) if piece.finish else {})
        if piece.tokens:
            envelope["logprobs"] = [
                {**_logprob(token), "top_logprobs": list(map(_logprob, token.alternatives))}
                for token in piece.tokens
            ]
        return self._reply(envelope, piece.parts)

    def _envelope(self, ending: shapes.Ending) -> shapes.Envelope:
        head = {"model": self._model, "created_at": timestamp(), "done": bool(ending)}
        return cast(shapes.Envelope, {**head, **ending})


class ChatFormatter(Formatter):
    def _reply(self, envelope: shapes.Envelope, parts: Sequence[Part]) -> shapes.ChatReply:
        message = shapes.AssistantMessage(role="assistant", content=text_of(parts, Content))
        if thinking := text_of(parts, Reasoning):
            message["thinking"] = thinking
        for call in calls_of(parts):
            arguments = arguments_as_object(call.arguments)
            function = shapes.CalledFunction(index=call.index, name=call.name, arguments=arguments)
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {**envelope, "message": message}


class GenerateFormatter(Formatter):
    def __init__(self, model: str, prompt: Prompt = "") -> None:
        super().__init__(model)
        self._turns = prompt.messages if isinstance(prompt, Conversation) else ()
        self._said: list[str] = []

    def _reply(self, envelope: shapes.Envelope, parts: Sequence[Part]) -> shapes.GenerateReply:
        reply = cast(shapes.GenerateReply, {**envelope, "response": text_of(parts, Content)})
        if thinking := text_of(parts, Reasoning):
            reply["thinking"] = thinking
        self._said.append(reply["response"])
        if envelope["done"] and self._turns:
            answer = Message("assistant", "".join(self._said))
            reply["context"] = history.packed([*self._turns, answer])
        return reply


def _ending(end: Choice | Delta, generation: RequestGroup) -> shapes.Ending:
    context, usage = generation.context, generation.usage
    now, admitted = context.elapsed_s, context.admitted_s or 0.0
    first_token = context.first_token_s or now
    return {
        "done_reason": "length" if end.finish == "length" else "stop",
        "total_duration": nanoseconds(now),
        "load_duration": nanoseconds(admitted),
        "prompt_eval_count": usage.prompt,
        "prompt_eval_duration": nanoseconds(first_token - admitted),
        "eval_count": usage.completion,
        "eval_duration": nanoseconds(now - first_token),
    }


def _logprob(token: Token) -> shapes.TokenLogprob:
    return {"token": text_of_token(token), "logprob": logprob_of(token), "bytes": list(token.data)}
