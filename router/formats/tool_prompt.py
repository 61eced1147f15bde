"""Tools for a format that cannot write them: a prompt of ours, and calls and results as text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from router.formats.parser import Dialect, dialect_named, write_calls
from router.formats.parser.dialect import MARKER
from router.formats.template import describe
from router.formats.turns import Abilities, named_results, paragraphs, with_instructions
from router.types.conversation import Conversation, Message, ToolCall

# Tuned on SmolLM2-1.7B, which calls a tool even for "Hello" unless told first that most messages
# need none. Small changes to the wording move that balance.
_INSTRUCTIONS = """\
You are a helpful assistant. You have access to the following tools:
<tools>{tools}</tools>

Most messages need no tool: answer those yourself, in plain words. \
If the user asks for something that a tool can provide, call it, in this format:
{example}
Otherwise, just answer."""

_EXAMPLE = ToolCall("functions.tool_name:0", "tool_name", '{"parameter": "value"}')
_RESULT = "The tool {name} returned:\n<tool_response>\n{content}\n</tool_response>"
PROMPT_TAGS = frozenset(MARKER.findall(_INSTRUCTIONS + _RESULT))


def with_tool_prompt(
    conversation: Conversation, abilities: Abilities, dialect: Dialect
) -> Conversation:
    """Writes into plain turns whatever the format cannot. The conversation is already quoted."""
    messages, tools = conversation.messages, conversation.tools
    if not abilities.results:
        messages = tuple(_results_as_text(messages))
    if not abilities.calls:
        messages = tuple(_calls_as_text(message, dialect) for message in messages)
    if tools and not abilities.tools:
        instructions = _INSTRUCTIONS.format(
            tools=json.dumps([describe(tool) for tool in tools], ensure_ascii=False),
            example=write_calls(dialect, [_EXAMPLE]),
        )
        messages, tools = with_instructions(messages, instructions, abilities), ()
    return replace(conversation, messages=messages, tools=tools)


def _calls_as_text(message: Message, dialect: Dialect) -> Message:
    if not message.tool_calls:
        return message
    calls = write_calls(dialect if dialect.forms else dialect_named("hermes"), message.tool_calls)
    return replace(message, content=paragraphs(message.content, calls), tool_calls=())


def _results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Results and the user's words around them become one turn, as roles often must alternate."""
    for _, group in groupby(named_results(messages), lambda turn: turn.role in ("user", "tool")):
        run = list(group)
        if all(turn.role != "tool" for turn in run):
            yield from run
            continue
        texts = (
            _RESULT.format(name=turn.name, content=turn.content)
            if turn.role == "tool"
            else turn.content
            for turn in run
        )
        yield Message("user", paragraphs(*texts))
