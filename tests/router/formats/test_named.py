"""The named formats, against llama-cpp-python and MeetKai's published formats."""

import html
import re

import pytest
from llama_cpp.llama_chat_format import get_chat_completion_handler

from router.conversation import Tool
from router.formats.selection import format_names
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


SAME = [
    *("baichuan", "baichuan-2", "chatglm3", "chatml", "chatml-function-calling", "llama-2"),
    *("llama-3", "mistrallite", "oasst_llama", "openchat", "pygmalion", "qwen"),
    *("redpajama-incite", "snoozy", "zephyr"),
]


@pytest.mark.parametrize("name", SAME)
def test_markup_is_the_references(name):
    for chat in (CHAT[:2], CHAT):
        assert ours(name, chat) == reference(name, chat)
    if name not in ("qwen", "snoozy"):  # These have a default system prompt, and ours is our own.
        # Llama 2's starts with a space, which would stand between two BOS tokens.
        assert ours(name, CHAT[1:]) == reference(name, CHAT[1:]).removeprefix(" ")


@pytest.mark.parametrize(
    ("name", "fixed_prompt"),
    [
        ("vicuna", r"A chat.*questions\."),
        ("openbuddy", r"You are a helpful.*OpenAI\."),
        ("phind", r"You are.*assistant\."),
        ("intel", r"\{system_message\}"),
    ],
)
def test_the_system_message_takes_the_place_of_the_references_fixed_one(name, fixed_prompt):
    expected = re.sub(fixed_prompt, "SYS", reference(name, CHAT), flags=re.DOTALL)
    assert ours(name, CHAT) == expected


@pytest.mark.parametrize("name", ["gemma", "mistral-instruct"])
def test_the_system_message_that_the_reference_drops_joins_the_first_turn(name):
    assert ours(name, CHAT) == reference(name, (user("SYS\n\nU1"), *CHAT[2:]))


def test_alpaca_is_cued_to_answer():
    assert ours("alpaca", CHAT) == reference("alpaca", CHAT) + "### Response:"


def test_turns_are_kept_that_the_reference_finds_only_under_other_roles():
    def under(roles):
        return [{"role": roles.get(m.role, m.role), "content": m.content} for m in CHAT]

    assert ours("saiga", CHAT) == reference("saiga", under({"assistant": "bot"}))
    orca = reference("open-orca", under({"user": "User", "assistant": "Assistant"}))
    assert ours("open-orca", CHAT) == "SYS" + orca[orca.index("<|end_of_turn|>") :]


def without_preamble(prompt):
    return re.sub(r"(A chat between|You are an assistant\.)[^\n<]*", "PREAMBLE", prompt)


def test_functionary_is_the_references():
    assert without_preamble(ours("functionary", CHAT)) == without_preamble(
        reference("functionary", CHAT)
    )
    call = {"name": "ring_bell", "arguments": ring("east").arguments}
    theirs = [
        user("U1"),
        {"role": "assistant", "content": "A1", "function_call": call},
        {"role": "function", "name": "ring_bell", "content": "R1"},
    ]
    assert without_preamble(ours("functionary", LOOP, tools=[BELL])) == without_preamble(
        reference("functionary", theirs, functions=[WIRE_BELL["function"]], function_call="auto")
    )


def test_chatml_function_calling_has_the_references_turns():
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
    for chat in (CHAT[:2], CHAT[1:2]):
        assert re.match(r"<s>(?!\s*<s>)", render(named(name), *chat))
