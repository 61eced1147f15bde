"""The neutral conversation that every API translates into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cluster.protocol.media import Detail, Kind

Role = Literal["system", "user", "assistant", "tool"]

TEXT_INPUT = "input"  # The only argument of a tool that takes free text.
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
    optional: bool = False  # If it cannot be shown, a note takes its place and the request goes on.


@dataclass(frozen=True, slots=True)
class Document(Attachment):
    """A PDF or a text file. Before a prompt is written it becomes text, and perhaps images."""

    kind: Kind = "image"
    url: str = field(default="", repr=False)


Piece = str | Attachment


def apart(pieces: Iterable[Piece]) -> list[Piece]:
    """With a line break wherever two texts would run together, as 17 and 25 would into 1725."""
    spaced: list[Piece] = []
    for piece in filter(None, pieces):
        last = spaced[-1] if spaced else None
        touch = isinstance(last, str) and isinstance(piece, str)
        if touch and not (str(last)[-1].isspace() or str(piece)[0].isspace()):
            spaced.append("\n")
        spaced.append(piece)
    return spaced


def joined(texts: Iterable[str]) -> str:
    return "".join(map(str, apart(texts)))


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

    def of_parts(self, parts: Iterable[Piece]) -> "Message":
        """The message with a client's content parts, which stay apart."""
        return self.holding(apart(parts))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # A JSON schema.
    strict: bool = False
    text_format: "Constraint | None" = None  # A pattern or a grammar for its argument TEXT_INPUT.
    listed: bool = True  # If not, a later turn declares it, so that the prompt's start stays.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None  # None leaves it to the template.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # The answer goes on from the last message, which is the assistant's.
    generation_prompt: bool = True  # Whether the prompt ends by opening the assistant's turn.
    documents: tuple[Mapping[str, str], ...] = ()  # Retrieved passages, as templates take them.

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
