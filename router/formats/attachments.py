"""Takes a conversation's media through a format, and finds its placeholders in the prompt.

While turns are joined, split and quoted, each attachment is a random mark in its message's text.
So it goes wherever that text goes, and no client can type one.
"""

import re
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cluster.errors import RequestError
from cluster.protocol.media import Kind
from router.formats.placements import Placement
from router.tokenizer.quoting import MARK, TokenFinder
from router.types.conversation import Attachment, Message, Piece, apart

# The configured limit comes after truncation, which renders. This bounds the work until then.
MAX_ATTACHMENTS = 4096


def check_count(attachments: Sequence[Attachment]) -> None:
    if len(attachments) > MAX_ATTACHMENTS:
        message = f"The conversation has more than {MAX_ATTACHMENTS} pieces of media."
        raise RequestError(message, "messages")


@dataclass(frozen=True, slots=True)
class Spot:
    """Where an attachment's placeholder lies, in a prompt's text or in its ids."""

    attachment: Attachment
    start: int
    end: int


class Carrier:
    """Serves one prompt: `marked` first, then `unmarked`, and `spots` once it is written."""

    def __init__(self, placement: Placement, attachments: Sequence[Attachment]) -> None:
        check_count(attachments)
        self._placement = placement
        self._mark = secrets.token_hex(16)
        self._carried: list[Attachment] = []
        self._awaited: defaultdict[str, deque[Attachment]] = defaultdict(deque)
        self._counts: Counter[str] = Counter()
        kinds = Counter(placement.kind_for(attachment.kind) for attachment in attachments)
        for kind in kinds.keys() - placement.placeholders.keys():
            raise RequestError(f"This model takes no {kind}.", "messages")
        self._placeholders = TokenFinder(
            self._placeholder(kind, number + 1) for kind, n in kinds.items() for number in range(n)
        )

    def marked(self, message: Message) -> Message:
        pieces = message.pieces
        # Before quoting, as two harmless halves of a text can join into a control token.
        if order := self._placement.order:
            pieces.sort(key=lambda p: order.index("text" if isinstance(p, str) else self._kind(p)))
        elif self._placement.text_last and sum(isinstance(p, str) for p in pieces) == 1:
            pieces.sort(key=lambda p: isinstance(p, str))
        return message.holding(p if isinstance(p, str) else self._carry(p) for p in apart(pieces))

    def quote(self, text: str) -> str:
        """Keeps a typed placeholder as text. Not every one is a control token."""
        return MARK.join(self._placeholders.cut(text))

    def unmarked(self, message: Message) -> Message:
        # Few templates read parts in any turn but a user's, and all of them print text.
        as_parts = self._placement.text_key is not None and message.role == "user"
        return message.holding(self._pieces(message.content, as_parts))

    def spots(self, prompt: str) -> tuple[Spot, ...]:
        spots = [Spot(attachment, 0, 0) for attachment in self._awaited.pop("", ())]
        pieces, end = self._placeholders.split(prompt), 0
        if Counter(pieces[1::2]) != {text: len(items) for text, items in self._awaited.items()}:
            raise RequestError(
                "The model's chat format does not write each piece of media once. "
                "Send media in a user's message, or set the model's media_placement.",
                "messages",
            )
        for text, placeholder in zip(pieces[::2], pieces[1::2], strict=False):
            start = end + len(text)
            end = start + len(placeholder)
            spots.append(Spot(self._awaited[placeholder].popleft(), start, end))
        return tuple(spots)

    def _carry(self, attachment: Attachment) -> str:
        self._carried.append(attachment)
        return f"{self._mark}:{len(self._carried) - 1}:"

    def _pieces(self, content: str, as_parts: bool) -> Iterator[Piece]:
        first, *rest = re.split(rf"{self._mark}:(\d+):", content)
        yield first
        for index, text in zip(rest[::2], rest[1::2], strict=True):
            attachment = self._carried[int(index)]
            kind = self._kind(attachment)
            self._counts[kind] += 1
            placeholder = self._placeholder(kind, self._counts[kind])
            self._awaited[placeholder].append(attachment)
            if as_parts:
                yield replace(attachment, kind=kind)
            else:
                yield self._placement.before + placeholder + self._placement.after
            yield text

    def _kind(self, attachment: Attachment) -> Kind:
        return self._placement.kind_for(attachment.kind)

    def _placeholder(self, kind: str, number: int) -> str:
        return self._placement.placeholders[kind].replace("{}", str(number))
