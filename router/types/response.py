"""What the pipeline gives back, whichever API will format it."""

from collections.abc import AsyncIterable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from cluster.protocol.inspection import TokenInspection
from router.formats.events import Arguments, Content, Reasoning

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    data: bytes
    logprob: float | None  # The first token of a prompt has none.
    alternatives: tuple["Token", ...] = ()
    offset: int = 0  # Where its text starts, in characters.
    text: str = ""  # What it adds to the answer: whole characters, and none of a stop string.
    confidence: float | None = None
    inspected_token: TokenInspection | None = None


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str
    arguments: str


Part = Content | Reasoning | CallStart | Arguments


@dataclass(frozen=True, slots=True)
class Delta:
    """The next piece of one choice."""

    choice: int
    parts: list[Part]
    tokens: list[Token]  # When logprobs or an inspection were asked for.
    finish: FinishReason | None = None
    stop: str | None = None  # The client's stop string that ended the choice, if one did.
    prompt: Sequence[Token] = ()  # On a choice's first, if the prompt's logprobs were asked for.


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int
    cached: int
    completion: int
    reasoning: int
    # Whether a choice used every token that it had room for. A tenant's ceiling does not count.
    exhausted: bool = False


@dataclass(slots=True)
class Choice:
    """A stream of deltas, collected."""

    parts: list[Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish: FinishReason | None = None
    stop: str | None = None
    prompt: list[Token] = field(default_factory=list)


async def collect(deltas: AsyncIterable[Delta]) -> list[Choice]:
    choices: dict[int, Choice] = {}
    async for delta in deltas:
        choice = choices.setdefault(delta.choice, Choice())
        choice.parts += delta.parts
        choice.tokens += delta.tokens
        choice.prompt += delta.prompt
        choice.finish, choice.stop = delta.finish, delta.stop
    return [choices[index] for index in sorted(choices)]


def text_of(parts: Iterable[object], kind: type[Content | Reasoning]) -> str:
    return "".join([part.text for part in parts if isinstance(part, kind)])


def calls_of(parts: Iterable[Part]) -> list[CallStart]:
    """Each call with all of its arguments."""
    calls: dict[int, tuple[CallStart, list[str]]] = {}
    for part in parts:
        if isinstance(part, CallStart):
            calls[part.index] = part, [part.arguments]
        elif isinstance(part, Arguments):
            calls[part.index][1].append(part.text)
    return [replace(call, arguments="".join(pieces)) for call, pieces in calls.values()]
