"""Fits a conversation's attachments to a model, so that a long conversation can always go on.

What the user has just sent must be shown, or the request is refused. An agent cannot take back an
earlier turn or a tool's result, so there a note tells the model what it cannot see.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from cluster.protocol.engine import Capability, EngineInfo
from cluster.protocol.media import Kind, modality_of
from router.context.memory import TEXT_FACTOR
from router.context.request import RequestContext
from router.documents.reading import read_document, size_of
from router.formats.attachments import check_count
from router.models.model import Model
from router.types.conversation import Attachment, Conversation, Document, Message, Piece

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024  # Of all that a conversation's documents become.
MAX_DOCUMENTS = 256


@dataclass(frozen=True, slots=True)
class AttachmentPolicy:
    context: RequestContext
    model: Model
    limits: MediaConfig
    info: EngineInfo | None = None  # Without it, the model's files alone say what it takes.

    async def applied_to(self, conversation: Conversation) -> Conversation:
        """The result has no documents, and only media that the model can take."""
        if not conversation.attachments:
            return conversation
        check_count(conversation.attachments)
        conversation = await self._documents_read(_history_optional(conversation))
        conversation = _each(conversation, self._if_taken)
        conversation = self._latest(conversation, lambda _: True, self.limits.max_items)
        return self._latest(conversation, self.model.takes_as_images, self.model.max_images)

    def without(
        self, conversation: Conversation, reasons: Mapping[Attachment, str]
    ) -> Conversation:
        return _each(conversation, lambda a: [self._note(a, reasons[a]) if a in reasons else a])

    async def _documents_read(self, conversation: Conversation) -> Conversation:
        documents = [each for each in conversation.attachments if isinstance(each, Document)]
        most_images = min(self.limits.max_items, self.model.max_images or self.limits.max_items)
        pictures = 0 if self._why_not("image") else most_images
        salt, room = self.context.caller.cache_salt, MAX_DOCUMENT_BYTES
        read: dict[Attachment, list[Piece]] = {}
        for later, document in enumerate(reversed(documents)):
            try:
                if room < 0 or later >= MAX_DOCUMENTS:
                    raise RequestError("is past what one request can hold.")
                pieces = await read_document(document, self.limits, pictures, salt)
            except RequestError as error:
                if not document.optional:
                    number = len(documents) - later
                    raise RequestError(f"Document {number} {error}", "messages") from None
                pieces = [self._note(document, f"it {error}")]
            room -= size_of(pieces)
            self.context.memory.add(size_of(pieces) * TEXT_FACTOR)
            read[document] = pieces
        return _each(conversation, lambda attachment: read.get(attachment, [attachment]))

    def _if_taken(self, attachment: Attachment) -> list[Piece]:
        if not (reason := self._why_not(attachment.kind)):
            return [attachment]
        if not attachment.optional:
            raise RequestError(reason, "messages")
        return [self._note(attachment, f"this model takes no {attachment.kind}.")]

    def _why_not(self, kind: Kind) -> str:
        model, placement = self.model, self.model.chat_format.placement
        if placement is None:
            return model.chat_format.placement_reason
        if placement.kind_for(kind) not in placement.placeholders:
            return f"This model takes no {kind}."
        # If its files say that it takes media, a pool that has not run yet may take it.
        if model.metadata.takes_media or self.info is None:
            return ""
        if Capability(modality_of(kind)) in self.info.capabilities:
            return ""
        hint = " A GGUF needs its mmproj file." if model.metadata.takes_media is None else ""
        return f"{model.config.name} takes no {kind}.{hint}"

    def _latest(
        self, conversation: Conversation, counts: Callable[[Kind], bool], most: int | None
    ) -> Conversation:
        """The oldest go half a limit at a time, as each change costs the prefix cache."""
        count = sum(counts(attachment.kind) for attachment in conversation.attachments)
        if most is None or count <= most:
            return conversation
        step = max(1, most // 2)
        excess = math.ceil((count - most) / step) * step

        def kept(attachment: Attachment) -> list[Piece]:
            nonlocal excess
            if not (excess and attachment.optional and counts(attachment.kind)):
                return [attachment]
            excess -= 1
            return [self._note(attachment, "it has made room for later ones.")]

        return _each(conversation, kept)

    def _note(self, attachment: Attachment, reason: str) -> str:
        kind = "document" if isinstance(attachment, Document) else attachment.kind
        self.context.omitted.add(kind)
        return f"\n[You cannot see the {kind} that was here: {reason}]\n"


def _history_optional(conversation: Conversation) -> Conversation:
    """All but the media of the user's last message, unless that comes with a tool's result."""
    messages = conversation.messages
    marked = list(_each(conversation, lambda each: [replace(each, optional=True)]).messages)
    if (fresh := _fresh_turn(messages)) is not None:
        marked[fresh] = messages[fresh]
    return replace(conversation, messages=tuple(marked))


def _fresh_turn(messages: Sequence[Message]) -> int | None:
    # A last message of the assistant's is the start of its answer.
    end = len(messages) - (messages[-1].role == "assistant")
    unanswered = list(takewhile(lambda at: messages[at].role != "assistant", range(end)[::-1]))
    if any(messages[at].role == "tool" for at in unanswered):
        return None
    return next((at for at in unanswered if messages[at].role == "user"), None)


def _each(
    conversation: Conversation, change: Callable[[Attachment], Iterable[Piece]]
) -> Conversation:
    def changed(message: Message) -> Message:
        runs = ([piece] if isinstance(piece, str) else change(piece) for piece in message.pieces)
        return message.holding(piece for run in runs for piece in run)

    messages = (changed(message) if message.media else message for message in conversation.messages)
    return replace(conversation, messages=tuple(messages))
