"""The content blocks of a Messages request."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.anthropic.tools import ToolChange, ToolReference
from router.api.common.body import Body, by_type
from router.api.common.media_parts import base64_url, framed
from router.api.common.tools import Hosted
from router.types.conversation import Attachment, Document, Piece, ToolCall


def _text_as_block(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _only(kinds: dict[str, type[Body]]) -> BeforeValidator:
    named = (kind for kind in kinds if kind.isidentifier())
    return by_type(kinds, f"{', '.join(named)} blocks here")


class TextParam(Body):
    type: Literal["text"]
    text: str

    def pieces(self) -> list[Piece]:
        return [self.text]


Texts = Annotated[
    list[Annotated[TextParam, _only({"text": TextParam})]],
    BeforeValidator(_text_as_block, json_schema_input_type=str | list[TextParam]),
]


class Base64Source(Body):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return base64_url(self.data)


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageParam(Body):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def pieces(self) -> list[Piece]:
        # This API has no way to ask for more, and its clients scale their own images.
        return [Attachment("image", self.source.url, detail="high")]


_PLAIN: dict[str, type[Body]] = {"text": TextParam, "image": ImageParam}


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[
        list[Annotated[TextParam | ImageParam, _only(_PLAIN)]],
        BeforeValidator(_text_as_block, json_schema_input_type=str | list[TextParam | ImageParam]),
    ]


class Citations(Body):
    enabled: bool = False


class DocumentParam(Body):
    type: Literal["document"]
    source: TextSource | ContentSource | Base64Source | UrlSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None
    citations: Citations = Citations()

    def pieces(self) -> list[Piece]:
        content: list[Piece]
        match self.source:
            case TextSource(data=text):
                content = [text]
            case ContentSource(content=blocks):
                content = [piece for block in blocks for piece in block.pieces()]
            case file:
                content = [Document(url=file.url)]
        return framed(content, title=self.title, context=self.context)


class SearchResultParam(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts
    citations: Citations = Citations()

    def pieces(self) -> list[Piece]:
        return framed((block.text for block in self.content), title=self.title, source=self.source)


Said = TextParam | ImageParam | DocumentParam | SearchResultParam
_SAID = _PLAIN | {"document": DocumentParam, "search_result": SearchResultParam}


class ThinkingParam(Body):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingParam(Body):
    """Another server's cipher text, which no model here can read."""

    type: Literal["redacted_thinking"]


class ToolUseParam(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ToolResultParam(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Said | ToolReference, _only(_SAID | {"tool_reference": ToolReference})]],
        BeforeValidator(_text_as_block, json_schema_input_type=str | list[Said | ToolReference]),
    ] = []
    is_error: bool = False


BlockParam = (
    Said
    | ThinkingParam
    | RedactedThinkingParam
    | ToolUseParam
    | ToolResultParam
    | ToolChange
    | Hosted
)
_BLOCKS = _SAID | {
    "thinking": ThinkingParam,
    "redacted_thinking": RedactedThinkingParam,
    "tool_use": ToolUseParam,
    "tool_result": ToolResultParam,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
    r"(server|mcp)_tool_use|\w{1,32}_tool_result|mcp_tool_listing": Hosted,
}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[BlockParam, _only(_BLOCKS)]],
        BeforeValidator(_text_as_block, json_schema_input_type=str | list[BlockParam]),
    ] = []
