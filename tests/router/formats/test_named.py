"""The named formats, against what their publishers write."""

import html
import json
import re

import pytest
from llama_cpp.llama_chat_format import get_chat_completion_handler

from router.formats.selection import format_names
from router.types.conversation import Attachment, Tool
from tests.router.formats.conversations import (
    AWKWARD_CHAT,
    BELL,
    FINISHED_LOOP,
    assistant,
    lost_words,
    named,
    render,
    result,
    ring,
    system,
    templated,
    user,
)

CHAT = (system("SYS"), user("U1"), assistant("A1"), user("U2"))
LOOP = (user("U1"), assistant("A1", ring("east")), result("R1"))
WIRE_BELL = {
    "type": "function",
    "function": {"name": BELL.name, "description": BELL.description, "parameters": BELL.parameters},
}


class PromptSeenError(Exception):
    pass


class Recorder:
    """Takes a model's place, to catch the prompt that a handler would give it."""

    verbose = False

    def tokenize(self, text, **_):
        raise PromptSeenError(text.decode())

    def create_completion(self, prompt, **_):
        raise PromptSeenError(prompt)


def reference(name, messages, **options):
    wire = [m if isinstance(m, dict) else {"role": m.role, "content": m.content} for m in messages]
    with pytest.raises(PromptSeenError) as seen:
        get_chat_completion_handler(name)(llama=Recorder(), messages=wire, **options)
    return seen.value.args[0]


def ours(name, messages, **options):
    return render(named(name, adds_bos=False), *messages, **options)


def test_there_are_34_and_each_has_stops():
    assert len(format_names()) == 34
    assert all(named(name).stops for name in format_names())


CHATML = (
    "<|im_start|>system\nSYS<|im_end|>\n<|im_start|>user\nU1<|im_end|>\n"
    "<|im_start|>assistant\nA1<|im_end|>\n<|im_start|>user\nU2<|im_end|>\n<|im_start|>assistant\n"
)
LLAMA_3 = (
    "<|start_header_id|>system<|end_header_id|>\n\nSYS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU1<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA1<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU2<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
VICUNA = "SYS USER: U1 ASSISTANT: A1</s>USER: U2 ASSISTANT:"
# `CHAT` as each publisher writes it. docs/formats.md names the sources.
PUBLISHED = {
    "alpaca": (
        "SYS\n\n### Instruction:\nU1\n\n### Response:A1</s>\n\n"
        "### Instruction:\nU2\n\n### Response:"
    ),
    "baichuan": "SYS<reserved_102>U1<reserved_103>A1<reserved_102>U2<reserved_103>",
    "baichuan-2": "SYS<reserved_106>U1<reserved_107>A1<reserved_106>U2<reserved_107>",
    "chatglm3": (
        "[gMASK]sop<|system|>\n SYS<|user|>\n U1<|assistant|>\n A1<|user|>\n U2<|assistant|>"
    ),
    "chatml": CHATML,
    "gemma": (
        "<start_of_turn>user\nSYS\n\nU1<end_of_turn>\n<start_of_turn>model\nA1<end_of_turn>\n"
        "<start_of_turn>user\nU2<end_of_turn>\n<start_of_turn>model\n"
    ),
    "intel": "### System:\nSYS\n### User:\nU1\n### Assistant:\nA1\n### User:\nU2\n### Assistant:\n",
    "llama-2": "<s>[INST] <<SYS>>\nSYS\n<</SYS>>\n\nU1 [/INST] A1 </s><s>[INST] U2 [/INST]",
    "llama-3": LLAMA_3,
    "mistral-instruct": "[INST] SYS\n\nU1 [/INST] A1</s>[INST] U2 [/INST]",
    "mistrallite": "<|prompter|>SYS\n\nU1</s><|assistant|>A1</s><|prompter|>U2</s><|assistant|>",
    "oasst_llama": (
        "<|system|>SYS</s><|prompter|>U1</s><|assistant|>A1</s><|prompter|>U2</s><|assistant|>"
    ),
    "open-orca": (
        "SYS<|end_of_turn|>User: U1<|end_of_turn|>Assistant: A1<|end_of_turn|>"
        "User: U2<|end_of_turn|>Assistant:"
    ),
    "openbuddy": "SYS\n\nUser: U1\nAssistant: A1\nUser: U2\nAssistant:",
    "openchat": (
        "SYS<|end_of_turn|>GPT4 Correct User: U1<|end_of_turn|>"
        "GPT4 Correct Assistant: A1<|end_of_turn|>"
        "GPT4 Correct User: U2<|end_of_turn|>GPT4 Correct Assistant:"
    ),
    "phind": (
        "### System Prompt\nSYS\n\n### User Message\nU1\n\n### Assistant\nA1\n\n"
        "### User Message\nU2\n\n### Assistant\n"
    ),
    "pygmalion": "<|system|>SYS<|user|>U1<|model|>A1<|user|>U2<|model|>",
    "qwen": CHATML,
    "redpajama-incite": "SYS\n<human>: U1\n<bot>: A1\n<human>: U2\n<bot>:",
    "saiga": "<s>system\nSYS</s><s>user\nU1</s><s>bot\nA1</s><s>user\nU2</s><s>bot\n",
    "snoozy": (
        "### Instruction:\nSYS\n### Prompt: U1\n### Response: A1\n### Prompt: U2\n### Response:"
    ),
    "vicuna": VICUNA,
    "zephyr": (
        "<|system|>\nSYS</s>\n<|user|>\nU1</s>\n<|assistant|>\nA1</s>\n"
        "<|user|>\nU2</s>\n<|assistant|>\n"
    ),
    "llama-3-vision-alpha": LLAMA_3.replace("U1", "<image>U1"),
    "llava-1-5": VICUNA.replace("U1", "<image>\nU1"),
    "llava-1-6": VICUNA.replace("U1", "<image>\nU1"),
    "minicpm-v-2.6": CHATML.replace("U1", "(<image>./</image>)\nU1"),
    "moondream": "<image>\n\nQuestion: SYS\n\nU1\n\nAnswer: A1\n\nQuestion: U2\n\nAnswer:",
    "nanollava": CHATML.replace("U1", "<image>\nU1").replace("<|im_end|>\n", "<|im_end|>"),
    "obsidian": CHATML.replace("U1", "U1\n<image>").replace("<|im_end|>", "\n###"),
}


@pytest.mark.parametrize("name", [name for name in format_names() if "function" not in name])
def test_markup_is_the_publishers(name):
    pieces = [Attachment("image", ""), "U1"] if "<image>" in PUBLISHED[name] else ["U1"]
    assert ours(name, (CHAT[0], CHAT[1].holding(pieces), *CHAT[2:])) == PUBLISHED[name]


@pytest.mark.parametrize("name", format_names())
def test_no_empty_system_turn_is_made_up(name):
    empty = ours(name, (system("zq"), user("U1"))).replace("zq", "")
    if name not in ("baichuan", "baichuan-2"):  # Their system turn has no markup.
        assert ours(name, [user("U1")]) != empty


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("llama-2", "code-llama-instruct"),
        ("llama-3", "llama-3-instruct"),
        ("chatml", "openhermes-2.5"),
        ("qwen", "qwen1.5-chat"),
        ("minicpm-v-2.6", "MiniCPM-V-2.6"),
        ("gemma", "gemma-3-1b-it"),
    ],
)
def test_a_format_writes_what_its_models_template_does(reference_data, name, template):
    sources = json.loads((reference_data / "chat-templates.json").read_text(encoding="utf-8"))
    theirs = templated(sources[template])
    spaced = (user(" U1\n"), assistant(" A1 "), user("U2\n"))
    for chat in CHAT, CHAT[:2], CHAT[1:], CHAT[1:2], spaced:
        expected = re.sub(r"^(<s>|<bos>|<\|begin_of_text\|>)", "", render(theirs, *chat))
        assert ours(name, chat).removeprefix("<s>") == expected


def test_llama_2_keeps_a_system_message_that_the_assistant_follows():
    assert ours("llama-2", (CHAT[0], *CHAT[2:])) == (
        "<s>[INST] <<SYS>>\nSYS\n<</SYS>> [/INST] A1 </s><s>[INST] U2 [/INST]"
    )
    assert ours("llama-2", (user("Q"), assistant("A ")), continues=True) == "<s>[INST] Q [/INST] A "


def without_preamble(prompt):
    return re.sub(r"You are an assistant\.[^\n<]*", "PREAMBLE", prompt)


def test_functionary_is_meetkais():
    assert without_preamble(ours("functionary", CHAT)) == (
        "system:\nPREAMBLE\nsystem:\nSYS\nuser:\n</s>U1\nassistant:\nA1\nuser:\n</s>U2\nassistant:\n"
    )
    assert without_preamble(ours("functionary", LOOP, tools=[BELL])) == (
        f"system:\n{NAMESPACE}\n"
        "system:\nPREAMBLE\nuser:\n</s>U1\nassistant:\nA1\n"
        'assistant to=functions.ring_bell:\n{"tower": "east"}</s>'
        "function name=functions.ring_bell:\nR1\nassistant"
    )


def test_chatml_function_calling_has_the_references_turns():
    # llama-cpp-python is this format's publisher.
    assert ours("chatml-function-calling", CHAT) == reference("chatml-function-calling", CHAT)
    call = {"function": {"name": "ring_bell", "arguments": ring("east").arguments}}
    theirs = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [call]}]
    name = "chatml-function-calling"
    # The reference escapes its quotes as HTML.
    expected = html.unescape(reference(name, theirs, tools=[WIRE_BELL], tool_choice="auto"))
    prompt = ours(name, (*CHAT, assistant("", ring("east"))), tools=[BELL])
    instructions, _, turns = prompt.partition("<|im_end|>")
    assert turns == expected.partition("<|im_end|>")[2]
    assert instructions.startswith("<|im_start|>system\nSYS\n\n")
    assert "\nfunctions.ring_bell:\n{" in instructions


NAMESPACE = """\
// Supported function definitions that should be called when necessary.
namespace functions {

// Rings a bell.
type ring_bell = (_: {
// Which <tower>, e.g. Süd.
tower: string,
}) => any;

} // namespace functions"""


def test_functionary_v1_is_meetkais():
    assert without_preamble(ours("functionary-v1", LOOP, tools=[BELL])) == (
        f"system:\n{NAMESPACE}<|END_OF_SYSTEM|>\n"
        "system:\nPREAMBLE<|END_OF_SYSTEM|>\n"
        "user:\nU1<|END_OF_USER|>\n"
        "assistant:\nA1\n"
        '<|START_OF_FUNCTION_CALL|>ring_bell:\n{"tower": "east"}<|END_OF_FUNCTION_CALL|>\n'
        "function name=ring_bell:\nR1<|END_OF_FUNCTION_RESULT|>\n"
        "assistant:\n"
    )


def test_functionary_v2_is_meetkais():
    assert without_preamble(ours("functionary-v2", LOOP, tools=[BELL])) == (
        f"<|from|>system\n<|recipient|>all\n<|content|>{NAMESPACE}\n"
        "<|from|>system\n<|recipient|>all\n<|content|>PREAMBLE\n"
        "<|from|>user\n<|recipient|>all\n<|content|>U1\n"
        "<|from|>assistant\n<|recipient|>all\n<|content|>A1\n"
        '<|from|>assistant\n<|recipient|>ring_bell\n<|content|>{"tower": "east"}<|stop|>\n'
        "<|from|>ring_bell\n<|recipient|>all\n<|content|>R1\n"
        "<|from|>assistant\n<|recipient|>"
    )


def test_a_namespace_holds_nested_shared_and_odd_schemas():
    schema = {
        "$defs": {"Stop": {"properties": {"next": {"$ref": "#/$defs/Stop"}}}},
        "properties": {
            "deck": {"type": "array", "items": {"enum": ["upper", 2]}},
            "seats": {"type": ["integer", "null"], "description": "How\nmany", "minimum": 1},
            "route": {"anyOf": [{"$ref": "#/$defs/Stop"}, {"type": "string"}]},
            "note": True,
        },
        "required": ["deck"],
    }
    prompt = ours("functionary-v2", CHAT, tools=[Tool("book", "Books.", schema), Tool("ping")])
    assert (
        "type Stop = {\n    next?: Stop,\n};\n"
        "// Books.\ntype book = (_: {\n"
        'deck: ("upper" | 2)[],\n'
        "// How many. Minimum=1\nseats?: number | null,\n"
        "route?: Stop | string,\nnote?: any,\n}) => any;\n\n"
        "// \ntype ping = () => any;\n"
    ) in prompt


@pytest.mark.parametrize("name", format_names())
def test_nothing_that_was_sent_is_lost(name):
    assert not lost_words(named(name), AWKWARD_CHAT)
    assert not lost_words(named(name), FINISHED_LOOP, [BELL])
    assert BELL.description in render(named(name), user("Hi"), tools=[BELL])


@pytest.mark.parametrize("name", format_names())
def test_a_prompt_starts_with_one_bos(name):
    start = r"\[gMASK\]sop" if name == "chatglm3" else "<s>"
    for chat in (CHAT[:2], CHAT[1:2]):
        assert re.match(rf"{start}(?!\s*<s>)", render(named(name), *chat))
