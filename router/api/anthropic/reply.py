"""Formats an answer as a message of content blocks, whole or as events."""

import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from router.api.anthropic.errors import describe
from router.api.anthropic.request import MessagesRequest
from router.api.anthropic.shapes import (
    Block,
    Change,
    Ending,
    Event,
    MessageReply,
    MessageUsage,
    StopReason,
)
from router.api.common.sse import named_event
from router.api.common.tools import arguments_as_object
from router.formats.events import Arguments, Content, Reasoning
from router.pipelines.request_group import RequestGroup
from router.types.response import CallStart, Choice, Delta, Part, Usage, calls_of, collect, text_of

# Nothing checks it, but some clients drop a thinking block whose signature is empty.
SIGNATURE = "unsigned"


class MessageFormatter:
    def __init__(self, request: MessagesRequest, model: str) -> None:
        self._id = f"msg_{secrets.token_hex(12)}"
        self._model = model
        self._max_tokens = request.max_tokens
        self._omits_thinking = request.thinking.display == "omitted"

    async def whole(self, generation: RequestGroup) -> MessageReply:
        generation.context.response_id = self._id
        (choice,) = await collect(generation)
        usage = generation.usage
        return self._message(
            list(_blocks(self._shown(choice.parts))), self._ending(choice, usage), usage
        )

    async def events(self, generation: RequestGroup) -> AsyncIterator[bytes]:
        generation.context.response_id = self._id
        unfinished = Ending(stop_reason=None, stop_sequence=None)
        so_far = replace(generation.usage, completion=0, reasoning=0)
        yield named_event(
            {"type": "message_start", "message": self._message([], unfinished, so_far)}
        )
        blocks = _BlockStream()
        try:
            async for delta in generation:
                events = [event for part in self._shown(delta.parts) for event in blocks.add(part)]
                if delta.finish:
                    events += [*blocks.close(), *self._last_events(delta, generation.usage)]
                if events:
                    yield b"".join(map(named_event, events))
        except Exception as error:
            generation.context.fail(error)
            # No stop reason and no message_stop: a client must not take this for a whole answer.
            yield named_event(describe(error)[1])

    def _shown(self, parts: list[Part]) -> list[Part]:
        if not self._omits_thinking:
            return parts
        return [Reasoning("") if isinstance(part, Reasoning) else part for part in parts]

    def _message(self, content: list[Block], ending: Ending, usage: Usage) -> MessageReply:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **ending,
            "usage": _usage(usage),
        }

    def _last_events(self, delta: Delta, usage: Usage) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(delta, usage), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _ending(self, end: Choice | Delta, usage: Usage) -> Ending:
        reason: StopReason = "end_turn"
        if end.finish == "tool_calls":
            reason = "tool_use"
        elif end.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop}
        elif end.finish == "length":
            filled = usage.exhausted and usage.completion < self._max_tokens
            reason = "model_context_window_exceeded" if filled else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}


class _BlockStream:
    """One block is open at a time. A call, or another kind of text, starts the next."""

    def __init__(self) -> None:
        self._index = -1
        self._open: type[Part] | None = None

    def add(self, part: Part) -> Iterator[Event]:
        if isinstance(part, CallStart) or type(part) not in (self._open, Arguments):
            yield from self.close()
            self._index, self._open = self._index + 1, type(part)
            yield {
                "type": "content_block_start",
                "index": self._index,
                "content_block": _empty(part),
            }
        match part:
            case Content(text) if text:
                yield self._delta({"type": "text_delta", "text": text})
            case Reasoning(text) if text:
                yield self._delta({"type": "thinking_delta", "thinking": text})
            case CallStart(arguments=text) | Arguments(text=text) if text:
                yield self._delta({"type": "input_json_delta", "partial_json": text})

    def close(self) -> Iterator[Event]:
        if self._open is Reasoning:
            yield self._delta({"type": "signature_delta", "signature": SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, change: Change) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": change}


def _empty(part: Part) -> Block:
    if isinstance(part, CallStart):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _blocks(parts: Iterable[Part]) -> Iterator[Block]:
    for kind, run in groupby(parts, type):
        if kind is Content:
            yield {"type": "text", "text": text_of(run, Content)}
        elif kind is Reasoning:
            yield {"type": "thinking", "thinking": text_of(run, Reasoning), "signature": SIGNATURE}
        else:
            for call in calls_of(run):
                arguments = arguments_as_object(call.arguments)
                yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> MessageUsage:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
