"""Tools for a format that cannot write them: a prompt of ours, and calls and results as text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cluster.errors import RequestError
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


@dataclass(frozen=True, slots=True)
class Spelling:
    """How a dialect whose arguments are JSON writes a turn's calls."""

    call: str
    opening: str = ""
    between: str = "\n"
    closing: str = ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            self.call.format(
                id=call.id,
                name=call.name,
                json_name=json.dumps(call.name, ensure_ascii=False),
                arguments=call.arguments,
            )
            for call in calls
        )
        return self.opening + self.between.join(written) + self.closing


_OBJECT = '{{"name": {json_name}, "arguments": {arguments}}}'
_LLAMA_OBJECT = '{{"name": {json_name}, "parameters": {arguments}}}'

SPELLINGS = {
    # An array in one tag is the form that SmolLM2 was trained on.
    "hermes": Spelling(_OBJECT, "<tool_call>[", ", ", "]</tool_call>"),
    "llama3": Spelling(_LLAMA_OBJECT, between="; "),
    "mistral": Spelling(_OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "deepseek-v3": Spelling(f"```json\n{_LLAMA_OBJECT}\n```"),
    "deepseek-r1": Spelling(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
        "```json\n{arguments}\n```<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": Spelling(
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        between="",
        closing="<｜tool▁calls▁end｜>",
    ),
    "kimi-k2": Spelling(
        "<|tool_call_begin|>{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        between="",
        closing="<|tool_calls_section_end|>",
    ),
    "chatml-function-calling": Spelling("functions.{name}:\n{arguments}"),
}


def with_tool_prompt(
    conversation: Conversation, abilities: Abilities, dialect: str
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
            example=_spelling(dialect).write([_EXAMPLE]),
        )
        messages, tools = with_instructions(messages, instructions, abilities), ()
    return replace(conversation, messages=messages, tools=tools)


def _spelling(dialect: str) -> Spelling:
    if dialect not in SPELLINGS:
        raise RequestError(
            f"This model's chat format has no tools, and they cannot be prompted for in the "
            f"{dialect} dialect; set the model's tool_parser to one of {', '.join(SPELLINGS)}.",
            "tools",
        )
    return SPELLINGS[dialect]


def _calls_as_text(message: Message, dialect: str) -> Message:
    if not message.tool_calls:
        return message
    calls = _spelling(dialect).write(message.tool_calls)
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
