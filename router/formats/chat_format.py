"""A chat format, which turns a conversation into a prompt."""

import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from cluster.errors import RequestError
from router.formats.attachments import Carrier, Spot
from router.formats.parser import Dialect
from router.formats.placements import Placement
from router.formats.quoting import Quote, quoted
from router.formats.tool_prompt import PROMPT_TAGS, with_tool_prompt
from router.formats.turns import Abilities, arranged, paragraphs, with_instructions
from router.tokenizer.quoting import TokenFinder
from router.types.conversation import Conversation

_NO_MARKERS = TokenFinder(())
# Some vocabularies also add runs of whitespace, and words.
_FRAMING_TOKEN = re.compile(r"[^\w\s].*[^\w\s]")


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
    dialect_problem: str = ""  # If set, no call can be read, and a request with tools is refused.
    proof: tuple[tuple[str, bool], ...] = ()  # See `DialectChoice`.
    stops: tuple[str, ...]  # Besides the model's EOS and the dialect's ends of turn.
    can_reason: bool
    without_tools: Writer
    with_tools: Writer
    placement: Placement | None = None  # None where nothing says where media would go.
    placement_reason: str = ""
    tags: frozenset[str] = frozenset()  # Those that its template writes, such as `<tool_response>`.
    markers: TokenFinder = _NO_MARKERS  # Finds the tags that are tokens of the model.

    def for_tokens(self, added: Collection[str]) -> "ChatFormat":
        """The format for a tokenizer with these added tokens."""
        framing = "\0".join(self.dialect.framing)
        own = [token for token in added if token in framing and _FRAMING_TOKEN.search(token)]
        dialect = replace(self.dialect, other_markers=(*self.dialect.other_markers, *own))
        tags = self.tags | dialect.markers | PROMPT_TAGS
        markers = TokenFinder(tag for tag in tags if tag in added)
        return replace(self, dialect=dialect, markers=markers)

    def render(self, conversation: Conversation, quote: Quote) -> str:
        """The prompt, with `quote` applied to all of the request's text and to none of ours."""
        return self.render_with_media(conversation, quote)[0]

    def render_with_media(
        self, conversation: Conversation, quote: Quote
    ) -> tuple[str, tuple[Spot, ...]]:
        """The prompt, and where in it the placeholders are."""
        if self.dialect_problem and conversation.tools:
            raise RequestError(
                f"This model's calls cannot be read. {self.dialect_problem}", "tools"
            )
        writer = self.with_tools if conversation.tools else self.without_tools
        if not writer.abilities.history:
            conversation = _one_turn(conversation, writer.abilities)
        if not conversation.attachments:
            return _written(writer, self._adapted(conversation, writer, quote)), ()
        if self.placement is None:
            raise RequestError(self.placement_reason, "messages")
        carrier = Carrier(self.placement, conversation.attachments)
        marked = replace(conversation, messages=tuple(map(carrier.marked, conversation.messages)))
        adapted = self._adapted(marked, writer, lambda text: carrier.quote(quote(text)))
        messages = tuple(map(carrier.unmarked, adapted.messages))
        prompt = _written(writer, replace(adapted, messages=messages))
        return prompt, carrier.spots(prompt)

    def _adapted(self, conversation: Conversation, writer: Writer, quote: Quote) -> Conversation:
        abilities = writer.abilities
        if "{name}" in self.dialect.id_format:
            # A template may take any id, but its model copies the shape, which holds the name.
            abilities = replace(abilities, ids="numbered")
        messages = arranged(conversation.messages, abilities)
        if conversation.documents and not abilities.documents:
            messages = with_instructions(messages, _listed(conversation), abilities)
        conversation = quoted(replace(conversation, messages=messages), quote, self.markers)
        return with_tool_prompt(conversation, abilities, self.dialect)


def _listed(conversation: Conversation) -> str:
    """Its documents, for a format that has no place for them."""
    return paragraphs(
        *(
            "\n".join([f"Document {number}", *(f"{key}: {text}" for key, text in fields.items())])
            for number, fields in enumerate(conversation.documents, start=1)
        )
    )


def _one_turn(conversation: Conversation, abilities: Abilities) -> Conversation:
    turns = [message for message in conversation.messages if message.role != "system"]
    if len(turns) > 1:
        raise RequestError(
            f"This model's chat format takes a single turn, and the conversation has {len(turns)}. "
            "Send the question, with any image, as one user message.",
            "messages",
        )
    if not turns or abilities.system != "nowhere":
        return conversation
    # Before media is placed, as these models need their image ahead of all the text.
    systems = (message for message in conversation.messages if message.role == "system")
    opening = [piece for system in systems if system.pieces for piece in (*system.pieces, "\n\n")]
    return replace(conversation, messages=(turns[0].holding([*opening, *turns[0].pieces]),))


def _written(writer: Writer, conversation: Conversation) -> str:
    if conversation.continues:
        return _left_open(writer, conversation)
    return writer.write(conversation)


def _left_open(writer: Writer, conversation: Conversation) -> str:
    """The prompt, through the last message's text. A mark finds it even if the format trims it."""
    *earlier, last = conversation.messages
    mark = secrets.token_hex(16)
    marked = (*earlier, replace(last, content=last.content + mark))
    prompt, found, _ = writer.write(replace(conversation, messages=marked)).rpartition(mark)
    if not found or last.role != "assistant":
        raise RequestError(
            "This model's chat format does not write the assistant's message last, "
            "so it cannot be continued.",
            "messages",
        )
    return prompt
