"""A chat format, which turns a conversation into a prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from router.conversation import Conversation
from router.formats.parser import Dialect
from router.formats.quoting import Quote, quoted
from router.formats.tool_prompt import with_tool_prompt
from router.formats.turns import Abilities, arranged


@dataclass(frozen=True, slots=True)
class Writer:
    """A template or a named format's markup, with what it can write by itself."""

    write: Callable[[Conversation], str]
    abilities: Abilities


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    name: str
    reason: str
    dialect: Dialect
    dialect_reason: str
    stops: tuple[str, ...]  # Besides the model's EOS and the dialect's ends of turn.
    can_reason: bool
    without_tools: Writer
    with_tools: Writer

    def render(self, conversation: Conversation, quote: Quote) -> str:
        """The prompt, with `quote` applied to all of the request's text and to none of ours."""
        writer = self.with_tools if conversation.tools else self.without_tools
        abilities = writer.abilities
        if self.dialect.name == "kimi-k2":
            # Its templates take any id, but the model copies the shape, which holds the name.
            abilities = replace(abilities, ids="numbered")
        conversation = replace(conversation, messages=arranged(conversation.messages, abilities))
        conversation = quoted(conversation, quote)
        return writer.write(with_tool_prompt(conversation, abilities, self.dialect.name))
