"""Turns with known contents, and what a template makes of them."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cluster.errors import RequestError
from router.formats.derivation.atoms import (
    common_end,
    common_start,
    first_marker,
    from_each_marker,
    starts_with,
    without_start,
)
from router.formats.parser.schema import type_of
from router.formats.turns import Abilities
from router.types.conversation import Conversation, Message, Tool, ToolCall

# Words that no template contains. Keys are in alphabetical order, as some templates sort them.
ANSWER, THOUGHT = "zqanswer", "zqthought"
NAMES, IDS = ("zqfirst", "zqsecond"), ("zqidentaa", "zqidentbb")
STRINGS = {"zqkeya": "zqvaluea", "zqkeyb": "zqvalueb"}
TYPED: dict[str, Any] = {
    "zqarray": ["zqitem", "zqother"],
    "zqboolean": True,
    "zqnumber": -12.5,
    "zqobject": {"zqinner": False},
    "zqstring": "42",
    "zqtext": "zq < é & zq",
}
_USER, _FOLLOWING = "zquser", "zqfollowing"


class UnknownSyntaxError(Exception):
    """Why no dialect describes what a template writes. It completes "The template ..."."""


def tools() -> tuple[Tool, ...]:
    def parameters() -> dict[str, Any]:
        properties: dict[str, Any] = {
            key: {"type": type_of(value), "description": "A value."}
            for key, value in (STRINGS | TYPED).items()
        }
        properties["zqarray"]["items"] = {"type": "string"}
        properties["zqobject"]["additionalProperties"] = {"type": "boolean"}
        return {"type": "object", "properties": properties, "required": []}

    return tuple(Tool(name, "A tool.", parameters()) for name in NAMES)


@dataclass(frozen=True, slots=True)
class Turn:
    """An assistant's turn, from where its model would begin to write."""

    last: str  # At the end of a conversation.
    followed: str  # In the middle of one, up to the next message's own words.


@dataclass(frozen=True)
class Samples:
    write: Callable[[Conversation], str]
    abilities: Abilities

    def calls(self, *arguments: Mapping[str, Any]) -> tuple[ToolCall, ...]:
        """One for each, or only the first if the template takes no more."""
        numbered = self.abilities.ids == "numbered"
        return tuple(
            ToolCall(
                f"functions.{NAMES[at]}:{at}" if numbered else IDS[at],
                NAMES[at],
                json.dumps(each, ensure_ascii=False),
            )
            for at, each in enumerate(arguments[: 1 + self.abilities.parallel_calls])
        )

    def turn(self, *calls: ToolCall, content: str = "", reasoning: str = "") -> Turn:
        message = Message("assistant", content, reasoning=reasoning, tool_calls=calls)
        last, followed = self._both(message)
        last = last.removesuffix(self._appended)
        return Turn(self._own(last), self._own(followed))

    def prompt(self, *, thinking: bool = True) -> str:
        """What the prompt has after the user's words."""
        return self._after_user(thinking=thinking, generation_prompt=True)

    def instructions(self) -> str:
        """A whole prompt, with tools."""
        return self._render(thinking=False, generation_prompt=True)

    @cached_property
    def header(self) -> str:
        """What both the prompt and a written turn have between the user's words and the model's."""
        thinking = self._after_user(Message("assistant", ANSWER, reasoning=THOUGHT))
        turns = [self._answer[1] or self._answer[0], thinking if THOUGHT in thinking else ""]
        if self.abilities.calls:
            turns.append(self._both(Message("assistant", tool_calls=self.calls(STRINGS)))[1])
        return common_start(self.prompt(), *filter(None, turns), self.prompt())

    def _own(self, text: str) -> str:
        text = without_start(text, self.header)
        # After instructions of its own, a template may repeat the rest of the header.
        for end in from_each_marker(self.prompt()) if self._appended else ():
            if starts_with(text, end) and not starts_with(self.prompt(), self.header + end):
                return without_start(text, end)
        return text

    @cached_property
    def _answer(self) -> tuple[str, str]:
        return self._both(Message("assistant", ANSWER))

    @cached_property
    def _appended(self) -> str:
        """What the template puts after the last turn's end, whoever spoke."""
        last, followed = (text.partition(ANSWER)[2] for text in self._answer)
        shared = common_end(last, self._after_user())
        is_appended = followed and shared.strip() not in followed
        return shared.partition(first_marker(shared) or shared)[2] if shared and is_appended else ""

    def _both(self, message: Message) -> tuple[str, str]:
        calls = message.tool_calls
        following = [Message("tool", _FOLLOWING, c.name, tool_call_id=c.id) for c in calls]
        followed = self._after_user(message, *following or [Message("user", _FOLLOWING)])
        return self._after_user(message), followed.partition(_FOLLOWING)[0]

    def _after_user(self, *messages: Message, **options: bool) -> str:
        return self._render(*messages, **options).partition(_USER)[2]

    def _render(
        self, *messages: Message, thinking: bool = True, generation_prompt: bool = False
    ) -> str:
        """Empty if the template refuses."""
        conversation = Conversation(
            (Message("user", _USER), *messages),
            tools() if self.abilities.tools else (),
            thinking=thinking,
            generation_prompt=generation_prompt,
        )
        with suppress(RequestError):
            return self.write(conversation)
        return ""
