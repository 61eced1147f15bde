"""Rearranges a conversation's turns into an order that a format can write, losing none."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from router.types.conversation import Message, ToolCall

SystemPlace = Literal["anywhere", "first", "first, if the user is last", "nowhere"]
IdShape = Literal["any", "nine characters", "numbered"]


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a format can write by itself. The rest is done for it."""

    history: bool = True  # Without it, a conversation of several turns is refused.
    system: SystemPlace = "anywhere"
    documents: bool = False
    tools: bool = True
    calls: bool = True
    results: bool = True
    parallel_calls: bool = True
    text_with_calls: Literal["always", "without reasoning", "never"] = "always"
    one_answer: bool = False  # Whether just one turn of text may come between two of the user's.
    ids: IdShape = "any"


def arranged(messages: Sequence[Message], abilities: Abilities) -> tuple[Message, ...]:
    messages = list(_linked(messages, abilities.ids))
    if abilities.system != "anywhere":
        messages = _system_folded(messages, keep_first=_takes_system(messages, abilities))
    if not abilities.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if abilities.one_answer:
        messages = list(_texts_gathered(messages))
    if abilities.text_with_calls != "always":
        messages = list(_text_before_calls(messages, always=abilities.text_with_calls == "never"))
    return tuple(messages)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_instructions(
    messages: Sequence[Message], text: str, abilities: Abilities
) -> tuple[Message, ...]:
    """Adds text to the opening system message, or to whatever stands in for one."""
    if not _takes_system(messages, abilities):
        return tuple(_system_folded([Message("system", text), *messages], keep_first=False))
    if messages and messages[0].role == "system":
        return (replace(messages[0], content=paragraphs(messages[0].content, text)), *messages[1:])
    return (Message("system", text), *messages)


def _takes_system(messages: Sequence[Message], abilities: Abilities) -> bool:
    if abilities.system == "first, if the user is last":
        return bool(messages) and messages[-1].role == "user"
    return abilities.system != "nowhere"


def _system_folded(messages: Sequence[Message], *, keep_first: bool) -> list[Message]:
    """Joins system messages to the user's turn or the result beside them.

    They stay in their place, so that the prompt of a growing conversation keeps its start. A user's
    turn of their own would make many templates drop the reasoning before it.
    """
    turns: list[Message] = []
    waiting = ""
    for is_system, run in groupby(messages, lambda message: message.role == "system"):
        if not is_system:
            first, *rest = run
            if waiting and first.role == "assistant":
                turns.append(Message("user", waiting))
            elif waiting:
                first = replace(first, content=paragraphs(waiting, first.content))
            turns += first, *rest
            waiting = ""
            continue
        text = paragraphs(*(message.content for message in run))
        if keep_first and not turns:
            turns.append(Message("system", text))
        elif turns and turns[-1].role != "assistant":
            turns[-1] = replace(turns[-1], content=paragraphs(turns[-1].content, text))
        else:
            waiting = text
    return [*turns, Message("user", waiting)] if waiting or not turns else turns


def _linked(messages: Sequence[Message], shape: IdShape) -> Iterator[Message]:
    """Gives each call an id of the right shape, and each result the id of its call."""
    ids: dict[str, str] = {}
    # For results with no id: the calls of the latest turn that has any, by name and under None.
    latest: dict[str | None, deque[str]] = {}
    answered: set[str] = set()
    count = 0
    for message in messages:
        if message.role == "tool":
            sent = message.tool_call_id
            candidates = latest.get(message.name, latest.get(None))
            known = ids.get(sent) if sent else candidates and _next_in(candidates, answered)
            linked = known or _shaped(sent or "", message.name or "", count, shape)
            answered.add(linked)
            message = replace(message, tool_call_id=linked)
        elif message.tool_calls:
            calls = []
            turn: defaultdict[str | None, deque[str]] = defaultdict(deque)
            for call in message.tool_calls:
                shaped = _shaped(call.id, call.name, count, shape)
                ids[call.id] = shaped
                turn[call.name].append(shaped)
                turn[None].append(shaped)
                calls.append(replace(call, id=shaped))
                count += 1
            latest.update(turn)
            answered.difference_update(turn[None])
            message = replace(message, tool_calls=tuple(calls))
        yield message


def _next_in(calls: deque[str], answered: set[str]) -> str:
    """The first that has no result yet, or else the last."""
    while len(calls) > 1 and calls[0] in answered:
        calls.popleft()
    return calls[0]


def _shaped(sent: str, name: str, number: int, shape: IdShape) -> str:
    # Never random: the same history must give the same prompt, or no prefix is ever reused.
    if shape == "numbered" and not re.fullmatch(r"functions\.[^:]+:[0-9]+", sent):
        return f"functions.{name}:{number}"
    if shape == "nine characters" and not re.fullmatch("[A-Za-z0-9]{9}", sent):
        return hashlib.sha256(f"{number} {sent}".encode()).hexdigest()[:9]
    return sent or f"call_{number}"


def named_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each result the name of the tool that its id points to."""
    calls: dict[str | None, ToolCall] = {}
    for message in messages:
        calls.update((call.id, call) for call in message.tool_calls)
        if message.role == "tool" and not message.name:
            call = calls.get(message.tool_call_id)
            message = replace(message, name=call.name if call else "unknown")
        yield message


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Retells parallel calls as a series, each call just before its result."""
    waiting: list[Message] = []
    results: dict[str | None, list[Message]] = {}

    def series() -> Iterator[Message]:
        for turn in waiting:
            yield turn
            yield from results.pop(turn.tool_calls[0].id, ())
        for strays in results.values():
            yield from strays
        waiting.clear()
        results.clear()

    for message in messages:
        if waiting and message.role == "tool":
            results.setdefault(message.tool_call_id, []).append(message)
            continue
        yield from series()
        if len(message.tool_calls) > 1:
            waiting.append(replace(message, tool_calls=message.tool_calls[:1]))
            waiting += (Message("assistant", tool_calls=(call,)) for call in message.tool_calls[1:])
        else:
            yield message
    yield from series()


def _texts_gathered(messages: Sequence[Message]) -> Iterator[Message]:
    """Moves the text that came with a reply's calls into that reply's last turn of text."""
    for _, group in groupby(messages, lambda message: message.role == "user"):
        reply = list(group)
        spoken = [at for at, turn in enumerate(reply) if turn.role == "assistant" and turn.content]
        if any(reply[at].tool_calls for at in spoken):
            text = paragraphs(*(reply[at].content for at in spoken))
            for at in spoken:
                reply[at] = replace(reply[at], content=text if at == spoken[-1] else "")
            reply = [
                turn
                for turn in reply
                if turn.role != "assistant" or turn.content or turn.tool_calls
            ]
        yield from reply


def _text_before_calls(messages: Sequence[Message], *, always: bool) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls and message.content and (always or message.reasoning):
            yield Message("assistant", message.content, message.name)
            message = replace(message, content="")
        yield message
