"""Drops the oldest turns of a conversation that has outgrown the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from cluster.errors import ContextLengthError
from router.inputs.processor import Prepared, render, tokenized
from router.models.model import Model
from router.types.conversation import Conversation, Message
from router.types.request import Task

ANSWER_TOKENS = 1024  # The room to leave for an answer whose length the client has not limited.
# Only an engine knows how long media is. These are generous for most models.
MEDIA_TOKENS = {"image": 1200, "audio": 1500, "video": 4096}


def shortened(
    model: Model,
    task: Task,
    prompt: Conversation,
    prepared: Prepared,
    context_length: int,
) -> Prepared:
    """The most of the conversation that leaves room for an answer, or else the least of it.

    `prepared` has no ids yet, and the result has.
    """
    # Clients send a huge max_tokens to mean no limit, which must not cost them all their history.
    limit = context_length - min(task.max_tokens or ANSWER_TOKENS, context_length // 2)

    def if_fitting(candidate: Prepared) -> Prepared | None:
        try:
            candidate = tokenized(model, task, candidate, limit)
        except ContextLengthError:
            return None
        media = sum(MEDIA_TOKENS[spot.attachment.kind] for spot in candidate.spots)
        return candidate if len(candidate.ids) + media <= limit else None

    def starting_at(cut: int) -> Prepared:
        rest = replace(prompt, messages=kept(prompt.messages, cut))
        dropped = len(prompt.messages) - len(rest.messages)
        source = render(model, rest, task.tool_choice)
        return replace(prepared, source=source, dropped_messages=dropped)

    if whole := if_fitting(prepared):
        return whole
    if not (places := cuts(prompt.messages)):
        return tokenized(model, task, prepared, context_length)
    # Only the template knows what a turn costs, so each try is rendered whole. Hence few tries.
    first = bisect_left(
        places, True, hi=len(places) - 1, key=lambda cut: bool(if_fitting(starting_at(cut)))
    )
    return tokenized(model, task, starting_at(places[first]), context_length)


def cuts(messages: Sequence[Message]) -> list[int]:
    """Where the history may start: at a user's message or, after the last, at a round of calls."""
    question = _last_question(messages)
    callers = _callers(messages)
    places = []
    needed = len(messages)  # The earliest message that a result from here on answers.
    for at in reversed(range(len(messages))):
        needed = min(needed, callers.get(at, needed))
        if needed >= at and (
            messages[at].tool_calls if at > question else messages[at].role == "user"
        ):
            places.append(at)
    return places[::-1]


def kept(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """System messages and the user's last message stay, wherever the cut is."""
    question = _last_question(messages)
    return tuple(
        message
        for at, message in enumerate(messages)
        if at >= cut or at == question or message.role == "system"
    )


def _last_question(messages: Sequence[Message]) -> int:
    return max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)


def _callers(messages: Sequence[Message]) -> dict[int, int]:
    """For each result's place, its call's. A result with no known id answers the latest call."""
    calls: dict[str | None, int] = {}
    callers = {}
    for at, message in enumerate(messages):
        for call in message.tool_calls:
            calls[call.id] = calls[None] = at
        if message.role == "tool" and calls:
            callers[at] = calls.get(message.tool_call_id, calls[None])
    return callers
