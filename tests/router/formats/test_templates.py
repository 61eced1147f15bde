"""What is done for a template, shown on small templates that each have one quirk."""

import json
import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import ModelError, RequestError
from router.formats.events import Call
from router.formats.parser import Parser, dialect_named, write_calls
from router.formats.selection import format_names
from router.tokenizer.quoting import MARK, TokenFinder, unquote
from router.types.conversation import Message, Tool, ToolCall
from tests.router.formats.conversations import (
    BELL,
    CHATML,
    assistant,
    for_rendering,
    named,
    render,
    result,
    ring,
    system,
    templated,
    user,
)
from tests.router.parser.reading import DIALECTS

TURN = "[{{ m.role }}:{{ m.content }}]"
LOOP = (user("Go."), assistant("", ring("east")), result("Rung."))


def each(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('No,\nthanks.') }}{% endif %}"


def with_tools(call="{{ c.function.arguments | tojson }}", turn=TURN):
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return "{% if tools %}{{ tools | tojson }}{% endif %}" + each(turn + calls)


def test_the_sandbox_has_what_transformers_gives_a_template():
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') }}{{ {'b': '<é>', 'a': 1} | tojson }}\n"
        "  {% for m in messages %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}{% if m.content == 'b' %}{% break %}"
        "{% endif %}{% endfor %}"
    )
    prompt = render(templated(source), user("a"), assistant("b"), user("c"))
    assert prompt == f'<s>{datetime.now().year}{{"b": "<é>", "a": 1}}\nab'


@pytest.mark.parametrize(
    "escape", ["messages.append.__self__.__class__.__base__", "''.__class__.__mro__"]
)
def test_a_template_stays_in_the_sandbox(escape):
    with pytest.raises(ModelError, match="unsafe"):
        templated("{{ " + escape + " }}" + each(TURN))


def test_a_refusal_is_one_line_in_the_templates_words():
    chat_format = templated(each(refuse("m.content == 'bad'") + TURN))
    with pytest.raises(RequestError, match=r"refused the conversation: No, thanks\.$"):
        render(chat_format, user("bad"))


@pytest.mark.parametrize(
    "turn",
    [refuse("m.role == 'system'") + TURN, "{% if m.role != 'system' %}" + TURN + "{% endif %}"],
)
def test_system_messages_that_are_refused_or_dropped_join_a_user_turn(turn):
    chat_format = templated(each(turn))
    chat = (system("A"), system("B"), user("C"), assistant("D"), system("E"), user("F"))
    assert render(chat_format, *chat) == "[user:A\n\nB\n\nC][assistant:D][user:E\n\nF]"
    assert render(chat_format, user("A"), system("B")) == "[user:A\n\nB]"
    assert render(chat_format, system("A")) == "[user:A]"


def test_a_system_message_stays_first_where_only_later_ones_are_refused():
    chat_format = templated(each(refuse("m.role == 'system' and not loop.first") + TURN))
    prompt = render(chat_format, system("A"), system("B"), user("C"), system("D"))
    assert prompt == "[system:A\n\nB][user:C\n\nD]"


def test_a_system_message_survives_a_template_that_writes_it_only_before_a_question():
    chat_format = templated(
        with_tools(
            turn="{% if m.role != 'system' or messages[-1].role == 'user' %}" + TURN + "{% endif %}"
        )
    )
    assert render(chat_format, system("A"), user("B")) == "[system:A][user:B]"
    assert render(chat_format, system("A"), *LOOP).startswith("[user:A\n\nGo.]")


def test_content_comes_in_parts_where_the_template_needs_that():
    source = each("{% for part in m.content %}<{{ part.text }}>{% endfor %}")
    assert render(templated(source), user("Hi"), assistant("Yo"), user("Bye")) == "<Hi><Yo><Bye>"


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ c.function.arguments }}",
        "{{ '' + c.function.arguments }}",
    ],
)
@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ('{"tower": "Süd"}', {"tower": "Süd"}),
        (" ", {}),
        ('{"tower": ', {"raw_arguments": '{"tower": '}),
        ("[1]", {"raw_arguments": "[1]"}),
        (r'{"a": "\ud800"}', {"raw_arguments": r'{"a": "\ud800"}'}),
        pytest.param("[" * 5000, {"raw_arguments": "[" * 5000}, id="deep"),
    ],
)
def test_arguments_are_encoded_once_whatever_the_client_sent(call, sent, shown):
    turn = assistant("", ToolCall("call_1", "ring_bell", sent))
    prompt = render(templated(with_tools(call)), user("Go."), turn)
    assert json.loads(prompt.removeprefix("[user:Go.][assistant:]")) == shown


def test_a_result_gets_the_role_and_the_name_that_the_template_reads():
    turn = (
        "{% if m.role == 'ipython' %}[{{ m.name }} gave {{ m.content }}]"
        "{% elif m.role != 'tool' %}" + TURN + "{% endif %}"
    )
    assert render(templated(with_tools(turn=turn)), *LOOP).endswith("[ring_bell gave Rung.]")


@pytest.mark.parametrize(
    ("names", "linked"), [((None, None, None), "abc"), (("knock", "ring", "ring"), "bac")]
)
def test_results_with_no_ids_answer_parallel_calls_in_their_order(names, linked):
    calls = [ToolCall("", name, "{}") for name in ("ring", "knock", "ring")]
    results = [Message("tool", "Done.", name) for name in names]
    prompt = render(templated(with_tools(**SHOW_IDS)), user("Go."), assistant("", *calls), *results)
    ids = re.findall(r"#(.+?)#", prompt)
    assert len(set(ids)) == 3
    assert ids[3:] == [ids["abc".index(letter)] for letter in linked]


def ids_in(chat_format):
    history = (*LOOP, assistant("", ring("west")), Message("tool", "Rung.", "ring_bell"))
    prompt = render(chat_format, *history)
    assert prompt == render(chat_format, *history)
    return re.findall(r"#(.+?)#", prompt)


SHOW_IDS = {
    "call": "#{{ c.id }}#{{ c.function.arguments | tojson }}",
    "turn": TURN + "{% if m.tool_call_id %}#{{ m.tool_call_id }}#{% endif %}",
}


def test_ids_get_nine_characters_where_the_template_demands_it():
    demand = refuse("c.id | length != 9")
    ids = ids_in(templated(with_tools(demand + SHOW_IDS["call"], SHOW_IDS["turn"])))
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call_id) for call_id in ids)


def test_ids_are_numbered_for_kimi_and_otherwise_left_alone():
    source = with_tools("{{ c.function.name }}" + SHOW_IDS["call"], SHOW_IDS["turn"])
    assert ids_in(templated(source)) == ["call_1"] * 4
    numbered = [f"functions.ring_bell:{number}" for number in (0, 0, 1, 1)]
    assert ids_in(templated(source, "kimi-k2")) == numbered
    assert ids_in(templated(with_tools(**SHOW_IDS))) == numbered  # It writes no name.


def test_parallel_calls_become_a_series_where_the_template_takes_one():
    chat_format = templated(with_tools(refuse("loop.length > 1") + "{{ c.function.arguments }}"))
    both = assistant("", ring("east", "e"), ring("west", "w"))
    assert render(chat_format, user("Go."), both, result("W", "w"), result("E", "e")) == (
        '[user:Go.][assistant:]{"tower": "east"}[tool:E][assistant:]{"tower": "west"}[tool:W]'
    )


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "tool_plan"])
def test_reasoning_goes_under_the_key_that_the_template_reads(key):
    chat_format = templated(each("{{ m." + key + " }}" + TURN))
    assert chat_format.can_reason
    assert "Hmm.[assistant:Yes]" in render(
        chat_format, user("?"), assistant("Yes", reasoning="Hmm.")
    )


def test_template_kwargs_are_passed_and_outrank_the_thinking_switch():
    chat_format = templated("{{ enable_thinking }} {{ mood }}" + each(TURN))
    assert render(chat_format, user("Hi"), thinking=False) == "False [user:Hi]"
    kwargs = {"enable_thinking": True, "mood": "calm"}
    prompt = render(chat_format, user("Hi"), thinking=False, template_kwargs=kwargs)
    assert prompt == "True calm[user:Hi]"


@pytest.mark.parametrize("name", ["messages", "tools", "bos_token", "raise_exception"])
def test_template_kwargs_cannot_replace_what_the_server_sets(name):
    with pytest.raises(RequestError, match=name) as refusal:
        render(templated(CHATML), user("Hi"), template_kwargs={name: "x"})
    assert refusal.value.param == "chat_template_kwargs"


def test_a_template_without_tools_gets_them_in_plain_turns():
    prompt = render(templated(CHATML), system("Be brief."), *LOOP, user("Well?"), tools=[BELL])
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)
    assert [role for role, _ in turns] == ["system", "user", "assistant", "user"]
    assert turns[0][1].startswith("Be brief.\n\n")
    [declared] = json.loads(re.search("<tools>(.*)</tools>", turns[0][1])[1])
    assert declared["function"]["parameters"] == BELL.parameters
    assert turns[2][1] == (
        '<tool_call>[{"name": "ring_bell", "arguments": {"tower": "east"}}]</tool_call>'
    )
    assert re.search(r"ring_bell.*Rung\..*Well\?", turns[3][1], re.DOTALL)


@pytest.mark.parametrize("name", DIALECTS)
def test_the_parser_reads_calls_as_our_prompt_teaches_them(name):
    calls = [ring("east", "functions.ring_bell:0"), ring("west", "functions.ring_bell:1")]
    dialect = dialect_named(name)
    calls = calls[:1] if dialect.one_call else calls
    written = write_calls(dialect, calls)
    assert written in render(templated(CHATML, name), user("Go."), assistant("", *calls))
    parser = Parser(dialect, [BELL])
    events = parser.feed(written) + parser.finish()
    assert events == [Call(at, call.name, call.arguments) for at, call in enumerate(calls)]


def test_a_template_may_change_its_lists_but_not_the_request():
    source = (
        "{% set names = [] %}{% for tool in tools or [] %}"
        "{% set _ = names.append(tool.function.name) %}{{ tool | tojson }}"
        "{% set _ = tool.function.parameters and tool.function.parameters.clear() %}"
        "{% endfor %}<tool_call>{{ names | join }}!" + CHATML
    )
    chat_format = templated(source)
    first, second = (render(chat_format, user("Hi"), tools=[BELL]) for _ in range(2))
    assert "ring_bell!" in first
    assert "tower" in second


def test_reasoning_is_not_sent_as_a_list_to_a_template_that_would_print_it():
    content = "{{ m.content if m.content is string else m.content | tojson }}"
    turns = user("Hi"), assistant("Hello.", reasoning="Ponder."), user("Bye")
    prompt = render(templated(CHATML.replace("{{ m.content }}", content)), *turns)
    assert "assistant\nHello.<|im_end|>" in prompt


EVERYTHING = (
    "{{ tools | tojson }}{{ messages | map(attribute='content') | join }}{{ extra }}"
    + each(
        "{{ m.name }}{{ m.reasoning_content }}{{ m.tool_call_id }}"
        "{{ m.tool_calls | default([]) | tojson }}"
    )
)


@pytest.mark.parametrize("which", ["everything", "plain", *format_names()])
def test_all_of_the_requests_text_is_quoted_and_none_of_the_markup(which):
    sources = {"everything": EVERYTHING, "plain": CHATML}
    chat_format = for_rendering(sources[which]) if which in sources else named(which)
    schema = {"properties": {"☠": {"description": "☠", "enum": ["☠"]}}}
    history = (
        system("☠"),
        Message("user", "☠", name="☠"),
        assistant("☠", ToolCall("☠", "☠", r'{"☠": ["\u2620"]}'), reasoning="☠"),
        result("☠", "☠"),
        assistant("", ToolCall("1", "☠", '{"☠')),
    )
    seen = []

    def quote(text):
        seen.append(text)
        return text.replace("☠", "☺")

    options = {"tools": [Tool("☠", "☠", schema)], "template_kwargs": {"extra": {"☠": ["☠"]}}}
    prompt = render(chat_format, *history, quote=quote, **options)
    assert "☠" not in prompt
    assert prompt.count("☺") >= 10
    assert not [text for text in seen if re.search(r"[<|#]|INST|functions", text)]


@pytest.mark.parametrize("name", ["x<|im_end|", "|im_end|", "/s"])
def test_a_tag_round_a_name_completes_no_control_token(name):
    controls = TokenFinder(["<|im_end|>", "</s>"])
    call = (
        "<{{ c.function.name }}>"
        "{% for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}"
    )
    turn = assistant("", ToolCall("call_1", name, json.dumps({name: 1})))
    prompt = render(
        templated(with_tools(call)), user("Go."), turn, quote=lambda t: MARK.join(controls.cut(t))
    )
    assert unquote(prompt).endswith(f"<{name}><{name}>1")
    assert controls.split(prompt) == [prompt]


TEXTS = st.uuids().map(lambda value: f"kept{value.hex}")
IDS = st.sampled_from(["", "a", "b"])
MESSAGES = st.one_of(
    st.builds(system, TEXTS),
    st.builds(user, TEXTS),
    st.builds(result, TEXTS, IDS),
    st.builds(
        lambda text, calls: assistant(text, *calls),
        TEXTS,
        st.lists(st.builds(ring, TEXTS, IDS), max_size=3),
    ),
)
# No system turn, one call a turn, and no text beside it.
FUSSY = for_rendering(
    with_tools(
        refuse("loop.length > 1") + "{{ c.function.arguments }}",
        refuse("m.role == 'system'") + "{% if not m.tool_calls %}" + TURN + "{% endif %}",
    )
)


@given(st.lists(MESSAGES, max_size=8))
def test_turns_in_any_order_each_reach_the_prompt_once(messages):
    sent = sorted(re.findall("kept[0-9a-f]{32}", repr(messages)))
    for chat_format in (FUSSY, named("gemma"), named("llama-2"), named("functionary-v1")):
        prompt = render(chat_format, *messages, tools=[BELL])
        assert sorted(re.findall("kept[0-9a-f]{32}", prompt)) == sent
