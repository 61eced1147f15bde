"""Real models' templates, against transformers."""

import json
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from router.types.conversation import Conversation, Tool
from tests.router.formats.conversations import (
    AWKWARD_CHAT,
    AWKWARD_LOOP,
    BELL,
    FINISHED_LOOP,
    SCHEMA,
    SPECIAL_TOKENS,
    assistant,
    for_rendering,
    lost_words,
    render,
    result,
    ring,
    system,
    user,
)

WIRE_BELL = {
    "type": "function",
    "function": {"name": "ring_bell", "description": "Rings a bell.", "parameters": SCHEMA},
}
# These drop a system message, where we must not.
NO_SYSTEM = {"deepseek-v3", "orion-chat"}
# These take calls in a form of their own.
GLM4 = {"glm4-0414", "glm4-chat", "glm4-chat-1m"}


@pytest.fixture(scope="module")
def published(reference_data):
    sources = json.loads((reference_data / "chat-templates.json").read_text(encoding="utf-8"))
    load = cache(for_rendering)
    return [(name, source, load(source)) for name, source in sources.items()]


def reference(source, messages, tools=None, **variables):
    prompts, _ = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=source,
        add_generation_prompt=True,
        **SPECIAL_TOKENS,
        **variables,
    )
    return prompts[0]


def wire(*messages):
    return [{"role": message.role, "content": message.content} for message in messages]


def test_plain_chat_is_as_transformers_renders_it(published):
    turns = (user(" Où est <la> tour?\n"), assistant("À l'est."), user('Say "hi" & go.'))
    for name, source, chat_format in published:
        chats = [turns[:1], turns] + [(system("Be brief."), *turns)] * (name not in NO_SYSTEM)
        for chat in chats:
            assert render(chat_format, *chat) == reference(source, wire(*chat)), name


def test_a_tool_round_trip_is_as_transformers_renders_it(published):
    compared = 0
    for name, source, chat_format in published:
        question = wire(user("Ring it."))
        if name in GLM4 or "ring_bell" not in reference(source, question, [WIRE_BELL]):
            continue
        call = ring("Süd", "functions.ring_bell:0" if "Kimi" in name else "aB3dE6gH9")
        # This one prints the arguments as it gets them.
        arguments = call.arguments if name == "deepseek-v3" else json.loads(call.arguments)
        function = {"name": "ring_bell", "arguments": arguments}
        answer = {"role": "tool", "content": "Rung.", "tool_call_id": call.id}
        theirs = [
            *question,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": call.id, "type": "function", "function": function}],
            },
            answer | {"name": "ring_bell"} if name == "qwen1.5-chat" else answer,
            *wire(assistant("Done."), user("Thanks.")),
        ]
        ours = (
            user("Ring it."),
            assistant("", call),
            result("Rung.", call.id),
            assistant("Done."),
            user("Thanks."),
        )
        for length in (1, 3, 5):
            expected = reference(source, theirs[:length], [WIRE_BELL])
            assert render(chat_format, *ours[:length], tools=[BELL]) == expected, name
        compared += 1
    assert compared >= 40


def test_glm4_gets_calls_as_metadata_and_results_as_observations(published):
    for name, source, chat_format in published:
        if name not in GLM4:
            continue
        theirs = [
            *[{"role": "system", "content": "", "tools": [WIRE_BELL]}] * ("chat" in name),
            {"role": "user", "content": "Ring it."},
            {"role": "assistant", "metadata": "ring_bell", "content": '{"tower": "east"}'},
            {"role": "observation", "content": "Rung."},
        ]
        ours = (user("Ring it."), assistant("", ring("east")), result("Rung."))
        assert render(chat_format, *ours, tools=[BELL]) == reference(source, theirs, [WIRE_BELL])


def test_nothing_that_was_sent_is_lost(published):
    for name, _, chat_format in published:
        assert not lost_words(chat_format, AWKWARD_CHAT), name
        for tools in ([BELL], []):
            assert not lost_words(chat_format, AWKWARD_LOOP, tools), name
            assert not lost_words(chat_format, FINISHED_LOOP, tools), name


def test_every_model_is_shown_its_tools_and_never_the_word_none(published):
    tools = [BELL, Tool("list_ferries")]
    for name, _, chat_format in published:
        prompt = render(chat_format, *FINISHED_LOOP, tools=tools)
        assert "list_ferries" in prompt, name
        assert "None" not in prompt, name
        assert r"\"keptD" not in prompt, name


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("qwen3", {"enable_thinking": True}, {"enable_thinking": False}),
        ("Deepseek-V3.1", {"thinking": True}, {"thinking": False}),
        ("Baichuan-M2", {"thinking_mode": "on"}, {"thinking_mode": "off"}),
        ("MiniMax-M3", {"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
        ("seed-oss", {}, {"thinking_budget": 0}),
    ],
)
def test_thinking_reaches_the_templates_own_switch(published, name, on, off):
    source, chat_format = next(row[1:] for row in published if row[0] == name)
    assert chat_format.can_reason
    for thinking, variables in ((True, on), (False, off), (None, {})):
        expected = reference(source, wire(user("Hi")), **variables)
        assert render(chat_format, user("Hi"), thinking=thinking) == expected


def test_reasoning_reaches_every_template_that_reads_it(published):
    loop = (user("Go."), assistant("On it.", ring("east"), reasoning="Ponder."), result("Rung."))
    for name, source, chat_format in published:
        prompt = render(chat_format, *loop, tools=[BELL])
        assert "On it." in prompt, name
        if "reasoning_content" in source or "message.thinking" in source:
            assert "Ponder." in prompt, name


def test_a_continued_message_ends_the_prompt_and_loses_nothing_before_it(published):
    turns = (system("Be brief."), user("Where?"), system("In French."), assistant("À l'est, "))
    for name, _, chat_format in published:
        prompt = chat_format.render(Conversation(turns, continues=True), str)
        assert prompt.endswith("À l'est, "), name
        assert all(turn.content in prompt for turn in turns), name
