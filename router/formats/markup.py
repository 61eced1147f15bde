"""The two kinds of named format: plain turns, and turns with a syntax for tools.

In every pattern, `{}` stands for a message's text.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from router.formats.placements import Placement
from router.formats.turns import Abilities, named_results, paragraphs
from router.types.conversation import Conversation, Message, Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainMarkup:
    system: str | None  # None where the format has no such turn.
    user: str
    assistant: str
    stops: tuple[str, ...]
    cue: str | None = None  # What starts the answer, if not the start of an assistant's turn.
    opening: str = ""  # What starts the prompt, in the place of BOS.
    default_system: str | None = None  # For a conversation that brings none.
    system_anywhere: bool = False
    system_inside_user: bool = False  # Whether it starts the text of the first user's turn.
    trims: bool = False  # Whether a turn's text loses the whitespace at its ends.
    history: bool = True  # Whether it can write more than one turn.
    placement: Placement | None = None  # If it takes parts, they go ahead of their turn.

    @property
    def abilities(self) -> Abilities:
        plain = Abilities(tools=False, calls=False, results=False, history=self.history)
        if self.system_anywhere:
            return plain
        return replace(plain, system="first" if self.system else "nowhere")

    def write(self, conversation: Conversation) -> str:
        messages = list(conversation.messages)
        if self.default_system and not _has_system(messages):
            messages.insert(0, Message("system", self.default_system))
        if self.system and self.system_inside_user and _has_system(messages):
            system = self.system.format(messages.pop(0).content)
            first = messages.pop(0) if messages and messages[0].role == "user" else Message("user")
            messages.insert(0, first.holding([system, *first.pieces]))
        cue = self.assistant.partition("{}")[0] if self.cue is None else self.cue
        turns = "".join(map(self._turn, messages))
        return self.opening + turns + (cue if conversation.generation_prompt else "")

    def _turn(self, message: Message) -> str:
        patterns = {"system": self.system or "", "user": self.user, "assistant": self.assistant}
        text = message.content.strip() if self.trims else message.content
        return self._media(message) + patterns[message.role].format(text)

    def _media(self, message: Message) -> str:
        if not (own := self.placement):
            return ""
        return "".join(own.placeholders[item.kind] + own.after for _, item in message.media)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolMarkup:
    dialect: str
    system: str
    user: str
    assistant: str
    stops: tuple[str, ...]
    cue: str
    declare: Callable[[Sequence[Tool]], str]
    call: str  # With {name} and {arguments}.
    result: str  # With {name} and {}.
    calling_turn: str = "{}"  # Around a turn's text and calls.
    text_before_calls: str
    between_calls: str = ""
    # Where tools are offered, the model's first word chooses between a call and an answer.
    cue_with_tools: str
    assistant_with_tools: str | None = None
    # With a preamble, the tools and the preamble are two system turns that precede the client's.
    # Without, the tools join the client's system turn.
    preamble: str | None = None
    declares_no_tools: bool = False  # Whether an empty list of tools is declared too.
    parallel_calls: bool = True

    @property
    def abilities(self) -> Abilities:
        return Abilities(parallel_calls=self.parallel_calls)

    def write(self, conversation: Conversation) -> str:
        tools = conversation.tools
        messages = self._with_declarations(list(named_results(conversation.messages)), tools)
        turns = (self._turn(message, bool(tools)) for message in messages)
        cue = self.cue_with_tools if tools else self.cue
        return "".join(turns) + (cue if conversation.generation_prompt else "")

    def _with_declarations(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        declared = self.declare(tools) if tools or self.declares_no_tools else ""
        if self.preamble is not None:
            opening = [declared, self.preamble]
        elif _has_system(messages):
            opening = [paragraphs(messages.pop(0).content, declared)]
        else:
            opening = [declared]
        return [Message("system", text) for text in opening if text] + messages

    def _turn(self, message: Message, has_tools: bool) -> str:
        if message.role == "tool":
            return self.result.format(message.content, name=message.name)
        if message.tool_calls:
            text = message.content and self.text_before_calls.format(message.content)
            calls = self.between_calls.join(
                self.call.format(name=call.name, arguments=call.arguments)
                for call in message.tool_calls
            )
            return self.calling_turn.format(text + calls)
        assistant = (self.assistant_with_tools if has_tools else None) or self.assistant
        patterns = {"system": self.system, "user": self.user, "assistant": assistant}
        return patterns[message.role].format(message.content)


def _has_system(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[0].role == "system"
