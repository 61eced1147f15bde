"""With `tool_choice: auto`, text is free and a call that has opened is whole."""

import json
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.protocol.grammar import is_best_effort
from router.grammar.turn import MAX_FREE_TOOLS
from router.types.conversation import Tool
from tests.router.grammar import test_calls
from tests.router.grammar.walking import VOCABULARIES, allows, grammar_for, walk
from tests.router.parser.reading import DIALECTS, read, read_in_any_split
from tests.router.parser.writing import (
    FINAL,
    LEADING,
    TAGGED,
    TEXT_FRAMING,
    write_calls,
    write_thinking,
)

TOOLS = [replace(tool, strict=False) for tool in test_calls.TOOLS]
BOOKING = test_calls.BOOKING
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
both_vocabularies = pytest.mark.parametrize("vocabulary", ["plain", "special"])


@every_dialect
@both_vocabularies
def test_text_and_reasoning_are_free(dialect, vocabulary):
    grammar = grammar_for(dialect, TOOLS, vocabulary=vocabulary)
    header, _ = TEXT_FRAMING.get(dialect, ("", ""))
    draft = write_calls(dialect, [("nothing", {})])
    answers = ["", "booking é😀", '{"name": "Bo"}', "[1] a <b>", "Use `<tool_call>` <|im_start|>."]
    for answer in answers:
        assert allows(grammar, header + answer, vocabulary), answer
    assert allows(grammar, write_thinking(dialect, draft) + header + "No.", vocabulary)
    opened = grammar_for(dialect, TOOLS, vocabulary=vocabulary, reasoning_open=True)
    assert allows(opened, f"So:\n{write_calls(dialect, [BOOKING])}", vocabulary)


@every_dialect
@both_vocabularies
def test_a_call_is_held_once_it_opens(dialect, vocabulary):
    grammar = grammar_for(dialect, TOOLS, vocabulary=vocabulary)
    header, onward = TEXT_FRAMING.get(dialect, ("", "\n"))
    good = write_calls(dialect, [BOOKING])
    bad = [
        write_calls(dialect, [("book", {"hours": 2})]),
        write_calls(dialect, [("book", {"station": "Pier 4", "hours": 99})]),
        write_calls(dialect, [("book", {**BOOKING[1], "TWIN": 3})]).replace("TWIN", "hours"),
        good[: good.index("Pier")],
    ]
    if dialect not in (*LEADING, *FINAL, "glm4"):
        bad.append(good.replace("book", "look"))
    leads = ["", write_thinking(dialect, "Hm.")]
    if dialect not in (*LEADING, *FINAL):
        leads.append(f"{header}On it.{onward}")
    for lead in leads:
        assert allows(grammar, lead + good, vocabulary)
        for call in bad:
            assert not allows(grammar, lead + call, vocabulary), lead + call
    assert allows(grammar, write_calls(dialect, [BOOKING, ("ping", {})]), vocabulary)


def closed(schema):
    properties = {key: value for key, value in schema["properties"].items() if value}
    return {**schema, "properties": properties, "additionalProperties": False}


@every_dialect
@both_vocabularies
def test_any_walk_from_an_open_call_gives_a_valid_one(dialect, vocabulary):
    # A random walk would go on adding keys of its own.
    tools = [replace(t, parameters=closed(t.parameters)) for t in TOOLS[:2]]
    grammar = grammar_for(dialect, tools, vocabulary=vocabulary)
    for seed, tool in enumerate(tools):
        call = write_calls(dialect, [(tool.name, {"KEY": 1})])
        start = call[: call.index("KEY")].rstrip('"')
        text = walk(grammar, dialect, f"{dialect}{vocabulary}{seed}", vocabulary, start=start)
        (name, arguments), *_ = read(dialect, TOOLS, text).calls or [(text, None)]
        assert name == tool.name
        jsonschema.validate(arguments, tool.parameters)


WORDS = st.text("ab \n'\"\\é😀{<1", max_size=8)
STOP = st.fixed_dictionaries({"at": WORDS}, optional={"next": st.just({"at": ""})})
VALID = st.tuples(
    st.just("book"),
    st.fixed_dictionaries(
        {"station": WORDS, "hours": st.integers(1, 48)},
        optional={
            "size": st.sampled_from(["extra large", 3, None]),
            "code": st.just("AB12"),
            "note": st.sampled_from(["null?", None]),
            "floor": st.sampled_from(["12 A", 120]),
            "unlisted": st.sampled_from(["x", 1.5, True, {"b": [None], "a": {}}]),
        },
    ),
) | st.tuples(
    st.just("book-plan"),
    st.fixed_dictionaries(
        {"stops": st.lists(STOP, max_size=2), "paid": st.booleans()},
        optional={"day": st.just("2024-02-29"), "extra": st.sampled_from([[], "x", -1e-07])},
    ),
)


def shuffled(value, random):
    if isinstance(value, dict):
        items = random.sample(list(value.items()), len(value))
        return {key: shuffled(item, random) for key, item in items}
    return [shuffled(item, random) for item in value] if isinstance(value, list) else value


@every_dialect
@settings(max_examples=10)
@given(VALID, st.randoms(use_true_random=False), st.booleans(), st.sampled_from(VOCABULARIES[:2]))
def test_all_that_a_schema_allows_stays_possible(dialect, call, random, beside_strict, vocabulary):
    tools = [*TOOLS, Tool("halt", strict=beside_strict)]
    arguments = {k: v for k, v in call[1].items() if not (beside_strict and k == "unlisted")}
    text = write_calls(dialect, [(call[0], shuffled(arguments, random))])
    assert allows(grammar_for(dialect, tools, vocabulary=vocabulary), text, vocabulary), text


@both_vocabularies
@pytest.mark.parametrize(
    ("dialect", "output"),
    [
        ("hermes", '<tool_call>{"name":"ping","arguments":{}}</tool_call> Wait.'),
        ("hermes", '<tool_call>[{"name": "ping", "arguments": {}}]</tool_call>'),
        ("hermes", "<tool_call>\n" + json.dumps({"name": "count", "arguments": {"é": 1}}, indent=2) + "\n</tool_call>"),  # noqa: E501
        ("llama3", '{"type": "function", "name": "ping", "arguments": {}}'),
        ("glm4.5", "<tool_call>count<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
        ("harmony", " to=functions.ping<|channel|>commentary json<|message|>{}"),
        ("mistral", "[TOOL_CALLS]ping[CALL_ID]aB3dE6gH9[ARGS]{}"),
        ("qwen3-xml", "<tool_call>\n<function=book-plan>\n<parameter=paid>\nTrue\n</parameter>\n<parameter=stops>\n[]\n</parameter>\n</function>\n</tool_call>"),  # noqa: E501
    ],
)  # fmt: skip
def test_the_spelling_is_the_models_own(dialect, output, vocabulary):
    assert allows(grammar_for(dialect, TOOLS, vocabulary=vocabulary), output, vocabulary)
    assert len(read(dialect, TOOLS, output).calls) == 1


@both_vocabularies
@pytest.mark.parametrize("dialect", TAGGED)
def test_a_missing_closing_tag_is_not_forced_into_a_value(dialect, vocabulary):
    grammar = grammar_for(dialect, TOOLS, vocabulary=vocabulary)
    for arguments in (BOOKING[1], dict(reversed(BOOKING[1].items()))):
        output = write_calls(dialect, [("book", arguments)])
        for closer in ("\n</parameter>", "</parameter>", "</arg_value>", "</｜DSML｜parameter>"):
            output = output.replace(closer, "")
        assert allows(grammar, output, vocabulary), output
        assert read(dialect, TOOLS, output).calls == [BOOKING]


@both_vocabularies
def test_a_call_that_ends_inside_a_value_still_gets_its_required_keys(vocabulary):
    grammar = grammar_for("qwen3-xml", TOOLS, vocabulary=vocabulary)
    early = write_calls("qwen3-xml", [("book", {"station": "Pier 4"})]).replace(
        "</parameter>\n", ""
    )
    whole = f"{early}\n<parameter=hours>\n2\n</parameter>\n</function>\n</tool_call>"
    assert (allows(grammar, early, vocabulary), allows(grammar, whole, vocabulary)) == (False, True)
    assert read("qwen3-xml", TOOLS, list(whole)).calls == [BOOKING]


@pytest.mark.parametrize(
    ("dialect", "count"),
    [("hermes", 500), ("qwen3-xml", 500), ("pythonic", 500), ("harmony", 500), ("llama3", 250)],
)
def test_many_tools_stay_within_the_budget_for_a_mask(dialect, count):
    tools = [replace(TOOLS[0], name=f"book_{i}") for i in range(count)]
    grammar = grammar_for(dialect, tools)
    assert allows(grammar, write_calls(dialect, [(tools[-1].name, BOOKING[1])]))
    assert not allows(grammar, write_calls(dialect, [(tools[-1].name, {})]))
    assert grammar_for(dialect, TOOLS[:1] * (MAX_FREE_TOOLS + 1)) is None


def test_a_grammar_is_built_once_for_the_same_tools():
    assert grammar_for("hermes", TOOLS) is grammar_for("hermes", [*map(replace, TOOLS)])
    assert grammar_for("hermes", TOOLS) != grammar_for("hermes", TOOLS[1:])
    assert grammar_for("hermes", TOOLS) != grammar_for("hermes", TOOLS, vocabulary="special")


def test_callers_with_different_salts_share_no_cached_grammar():
    grammars = [grammar_for("hermes", TOOLS, cache_salt=salt) for salt in ("a", "b", None, None)]
    assert len(set(grammars)) == len(grammars)
    assert grammar_for("hermes", TOOLS, cache_salt="a") == grammars[0]
    assert is_best_effort(grammars[0])
    assert allows(grammars[0], write_calls("hermes", [BOOKING]))
    assert not is_best_effort(grammar_for("hermes", [Tool("f", strict=True)]))


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_string_may_hold_the_closing_tag(dialect):
    text = "<a>\n <parameter>1</parameter>\n <parameter>2</parameter>,\n</a>"
    calls = [("book", {"station": text, "hours": 2})]
    output = write_calls(dialect, calls)
    assert allows(grammar_for(dialect, TOOLS), output)
    assert read_in_any_split(dialect, TOOLS, output).calls == calls


@both_vocabularies
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dialect", TAGGED)
def test_a_long_bounded_string_stays_within_the_budget_for_a_mask(dialect, strict, vocabulary):
    note = {"type": ["string", "null"], "minLength": 3, "maxLength": 2000}
    tools = [test_calls.tool("f", {"note": note}, strict=strict)]
    grammar = grammar_for(dialect, tools, vocabulary=vocabulary)
    assert allows(grammar, write_calls(dialect, [("f", {"note": "a <b> é " * 9})]), vocabulary)
    assert not allows(grammar, write_calls(dialect, [("f", {"note": ""})]), vocabulary)
    if strict:
        for note in ("ab", "x" * 2001):
            assert not allows(grammar, write_calls(dialect, [("f", {"note": note})]), vocabulary)
