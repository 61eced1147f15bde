"""Conversations and formats that the tests of chat formats share."""

import json

from router.formats.selection import select_format
from router.models.metadata import Metadata
from router.types.conversation import Conversation, Message, Tool, ToolCall

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

SCHEMA = {
    "type": "object",
    "properties": {"tower": {"type": "string", "description": "Which <tower>, e.g. Süd."}},
    "required": ["tower"],
}
BELL = Tool("ring_bell", "Rings a bell.", SCHEMA)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning=reasoning, tool_calls=calls)


def ring(tower, call_id="call_1"):
    return ToolCall(call_id, "ring_bell", json.dumps({"tower": tower}, ensure_ascii=False))


def result(text, call_id="call_1"):
    return Message("tool", text, tool_call_id=call_id)


def templated(source, tool_parser="auto"):
    metadata = Metadata("llama", {"default": source}, "chat_template.jinja", SPECIAL_TOKENS)
    return select_format(metadata, tool_parser=tool_parser)


def for_rendering(source):
    """With a dialect named if none can be proved, as tools are otherwise refused."""
    chat_format = templated(source)
    return templated(source, "hermes") if chat_format.dialect_problem else chat_format


def named(name, **options):
    return select_format(Metadata("llama", special_tokens=SPECIAL_TOKENS), name, **options)


def render(chat_format, *messages, tools=(), quote=str, **options):
    return chat_format.render(Conversation(messages, tuple(tools), **options), quote)


# Every word that starts with "kept" must reach the prompt, whatever the format.
AWKWARD_CHAT = (
    system("keptA"),
    system("keptB"),
    user("keptC"),
    assistant("keptD"),
    system("keptE"),
    user("keptF"),
)
AWKWARD_LOOP = (
    system("keptA"),
    user("keptB"),
    assistant("keptC", ring("keptD", "call_one"), ring("keptE", "call_two")),
    result("keptF", "call_one"),
    result("keptG", "call_two"),
    assistant("", ToolCall("call_three", "ring_bell", '{"tower": "keptH')),
    result("keptI", "call_three"),
    assistant("", ToolCall("call_four", "ring_bell", "")),
    result("keptJ", "call_four"),
)
FINISHED_LOOP = (*AWKWARD_LOOP, assistant("keptK"), user("keptL"))


def lost_words(chat_format, messages, tools=()):
    prompt = render(chat_format, *messages, tools=tools)
    sent = (f"kept{letter}" for letter in "ABCDEFGHIJKL")
    return [word for word in sent if word in repr(messages) and word not in prompt]
