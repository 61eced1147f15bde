"""The neutral conversation that every API translates into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cluster.protocol.media import Detail, Kind

Role = Literal["system", "user", "assistant", "tool"]

VIDEO_FPS = 1.0
VIDEO_PIXELS = 224 * 224


@dataclass(frozen=True, slots=True)
class Attachment:
    """Media as a client named it, not yet loaded."""

    kind: Kind
    url: str = field(repr=False)
    fps: float = VIDEO_FPS
    max_pixels: int = VIDEO_PIXELS  # Of each frame of a video.
    detail: Detail = "auto"  # Of an image.


Piece = str | Attachment


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text. In a client's history it may be empty or broken.


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    media: tuple[tuple[int, Attachment], ...] = ()  # Each with its place in `content`.

    @property
    def pieces(self) -> list[Piece]:
        """Its text and its media, in their order."""
        pieces: list[Piece] = []
        start = 0
        for place, attachment in self.media:
            pieces += self.content[start:place], attachment
            start = place
        return [piece for piece in (*pieces, self.content[start:]) if piece]

    def holding(self, pieces: Iterable[Piece]) -> "Message":
        """The message with these in place of its text and media."""
        texts, media, length = [], [], 0
        for piece in pieces:
            if isinstance(piece, str):
                texts.append(piece)
                length += len(piece)
            else:
                media.append((length, piece))
        return replace(self, content="".join(texts), media=tuple(media))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # A JSON schema.
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None  # None leaves it to the template.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # The answer goes on from the last message, which is the assistant's.

    @property
    def attachments(self) -> list[Attachment]:
        return [attachment for message in self.messages for _, attachment in message.media]


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None  # With "required": the one tool to call, once.
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Constraint:
    """The shape that the answer must have."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any  # A schema, a pattern, a list of strings, or GBNF or Lark text.
    param: str  # The request's field, for error messages.
    strict: bool = True  # If not, what cannot be enforced of a schema is left out, not refused.
