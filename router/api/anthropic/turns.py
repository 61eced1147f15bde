"""The messages that turns of content blocks stand for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from cluster.errors import RequestError
from router.api.anthropic.blocks import (
    BlockParam,
    DocumentParam,
    RedactedThinkingParam,
    Said,
    SearchResultParam,
    TextParam,
    ThinkingParam,
    ToolResultParam,
    ToolUseParam,
    Turn,
)
from router.api.anthropic.tools import ToolChange, ToolReference, Toolset
from router.api.common.tools import Hosted
from router.formats.turns import paragraphs
from router.types.conversation import Message, Piece, Role, apart

_KINDS = {
    "system": TextParam | ToolChange,
    "user": Said | ToolResultParam | ToolChange | Hosted,
    "assistant": TextParam
    | ThinkingParam
    | RedactedThinkingParam
    | ToolUseParam
    | ToolChange
    | Hosted,
}


def messages_of(turns: Sequence[Turn], toolset: Toolset) -> Iterator[Message]:
    """As in Anthropic's API, neighbouring turns of one role are one turn."""
    for position, turn in enumerate(turns):
        for block in turn.content:
            if not isinstance(block, _KINDS[turn.role]):
                param = f"messages[{position}].content"
                message = f"{param}: a turn of the {turn.role} cannot have a {block.type} block."
                raise RequestError(message, param)
    for role, run in groupby(turns, lambda turn: turn.role):
        yield from _messages(role, list(run), toolset)


def omitted_from(turns: Sequence[Turn]) -> Iterator[str]:
    for block in (block for turn in turns for block in turn.content):
        for part in block.content if isinstance(block, ToolResultParam) else [block]:
            if isinstance(part, Hosted | RedactedThinkingParam):
                yield part.type
            elif isinstance(part, DocumentParam | SearchResultParam) and part.citations.enabled:
                yield "citations"


def _messages(role: Role, turns: list[Turn], toolset: Toolset) -> Iterator[Message]:
    blocks = [block for turn in turns for block in turn.content]
    results = [_result(block, toolset) for block in blocks if isinstance(block, ToolResultParam)]
    yield from results
    said = filter(None, (_pieces(turn.content, toolset) for turn in turns))
    pieces = [piece for paragraph in said for piece in ("\n\n", *paragraph)][1:]
    if pieces or not results:
        yield Message(
            role,
            reasoning=paragraphs(*(b.thinking for b in blocks if isinstance(b, ThinkingParam))),
            tool_calls=tuple(b.call() for b in blocks if isinstance(b, ToolUseParam)),
        ).holding(pieces)


def _result(block: ToolResultParam, toolset: Toolset) -> Message:
    # Templates have no place for the flag, so the model is told in words.
    pieces = ["Error: " if block.is_error else "", *_pieces(block.content, toolset)]
    return Message("tool", tool_call_id=block.tool_use_id).holding(pieces)


def _pieces(blocks: Iterable[BlockParam | ToolReference], toolset: Toolset) -> list[Piece]:
    pieces: list[Piece] = []
    for block in blocks:
        if isinstance(block, Said):
            pieces += block.pieces()
        elif isinstance(block, ToolReference | ToolChange):
            pieces.append(toolset.words_for(block))
    return apart(pieces)
