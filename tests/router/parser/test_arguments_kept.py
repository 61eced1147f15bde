"""A call has every argument that the model wrote, or it is no call."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.types.conversation import Tool
from tests.router.parser.reading import DIALECTS, read, read_in_any_split
from tests.router.parser.writing import TAGGED, write_calls

PROPERTIES = {"path": {"type": "string"}, "depth": {"type": "integer"}, "glob": {"type": "string"}}
TOOLS = [Tool("ls", parameters={"properties": PROPERTIES})]
ARGUMENTS = {"path": "src", "depth": 2, "glob": "*.py"}
CLOSERS = {"glm4.5": "</arg_value>", "deepseek-v3.2": "</｜DSML｜parameter>"}


def assert_stays_text(dialect, output):
    turn = read_in_any_split(dialect, TOOLS, output)
    assert (turn.content, turn.calls) == (output, [])
    assert read(dialect, TOOLS, list(output), stream_arguments=True).content == output


@pytest.mark.parametrize(
    "members",
    [
        '"args": {"path": "src"}',
        '"input": {"path": "src"}',
        '"path": "src"',
        '"id": "42"',
        '"type": "file"',
        '"arguments": {"path": "src"}, "depth": 2',
        '"depth": 2, "arguments": {"path": "src"}',
        '"arguments": {}, "parameters": {"path": "src"}',
        '"parameters": {}, "parameters": {"path": "src"}',
        '"arguments": {}, "name": "ls"',
        r'"arguments": "{\"path\": \"a\", \"path\": \"b\"}"',
    ],
)
@pytest.mark.parametrize(
    ("dialect", "frame"),
    [
        ("hermes", "<tool_call>{}</tool_call>"),
        ("hermes", "<tool_call>[{}]</tool_call>"),
        ("mistral", "[TOOL_CALLS][{}]"),
        ("llama3", "<|python_tag|>{}"),
        ("llama3", "{}"),
        ("deepseek-v3", "```json\n{}\n```"),
    ],
)
def test_arguments_outside_their_place_break_the_call(dialect, frame, members):
    assert_stays_text(dialect, frame.format(f'{{"name": "ls", {members}}}'))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_repeated_key_breaks_the_call(dialect):
    for arguments in ({"path": "a", "TWIN": "b"}, {"depth": [{"path": 1, "TWIN": 2}]}):
        output = write_calls(dialect, [("ls", arguments)]).replace("TWIN", "path")
        assert_stays_text(dialect, output)
    apart = {"path": "a", "depth": [{"path": 1}, {"path": 2}]}
    assert read(dialect, TOOLS, write_calls(dialect, [("ls", apart)])).calls == [("ls", apart)]


@pytest.mark.parametrize(
    ("dialect", "output"),
    [
        ("mistral", r'[TOOL_CALLS]ls[ARGS]{"path": "a", "p\u0061th": "b"}'),
        ("pythonic", """[ls(path="a", 'path'="b")]"""),
        ("mistral", '[TOOL_CALLS]ls[ARGS]{"path": "a"}, "depth": 2}'),
        ("glm4", 'ls\n{"path": "a"}{"depth": 2}'),
        ("llama3", '{"name": "ls", "parameters": {"path": "a"}}, "depth": 2}}'),
        ("qwen3-xml", "<tool_call><function=ls><parameter=path>a<parameter=depth>2</parameter></function></tool_call>"),  # noqa: E501
        ("qwen3-xml", "<tool_call><function=ls><parameter=path>\na\n<parameter=all>\n1\n</parameter></function></tool_call>"),  # noqa: E501
        ("glm4.5", "<tool_call>ls<arg_key>path</arg_key><arg_value>a<arg_key>all</arg_key><arg_value>1</arg_value></tool_call>"),  # noqa: E501
    ],
)  # fmt: skip
def test_a_call_whose_arguments_are_in_doubt_is_broken(dialect, output):
    assert_stays_text(dialect, output)


@pytest.mark.parametrize("dialect", TAGGED)
@settings(max_examples=12)
@given(keys=st.permutations(list(ARGUMENTS)), missing=st.sets(st.integers(0, 5), min_size=1))
def test_a_value_with_no_closing_tag_ends_at_the_next_tag(dialect, keys, missing):
    calls = [("ls", {key: ARGUMENTS[key] for key in keys}), ("ls", ARGUMENTS)]
    closer = "\n</parameter>" if dialect == "qwen3-xml" else CLOSERS.get(dialect, "</parameter>")
    first, *parts = write_calls(dialect, calls).split(closer)
    output = first + "".join(closer * (at not in missing) + part for at, part in enumerate(parts))
    for stream in (False, True):
        turn = read(dialect, TOOLS, list(output), stream_arguments=stream)
        assert (turn.content, json.dumps(turn.calls)) == ("", json.dumps(calls))
        assert read(dialect, TOOLS, output, stream_arguments=stream) == turn


@pytest.mark.parametrize("dialect", TAGGED)
@pytest.mark.parametrize(
    "text",
    [
        "Write <parameter=x> and <arg_key> there.",
        "<function>\n</function>\n</invoke>\n</tool_call>\nThe end.",
    ],
)
def test_a_tag_that_ends_nothing_is_text(dialect, text):
    calls = [("ls", {"path": text})]
    assert read_in_any_split(dialect, TOOLS, write_calls(dialect, calls)).calls == calls


def test_stray_text_after_a_closing_tag_joins_no_value():
    output = write_calls("qwen3-xml", [("ls", ARGUMENTS)])
    assert_stays_text("qwen3-xml", output.replace("</parameter>", "</parameter> and", 1))


@pytest.mark.parametrize(
    ("types", "value"), [(["string", "integer"], "1.10"), (["string", "number"], 1.1)]
)
def test_an_unquoted_fraction_is_a_number_only_where_one_is_allowed(types, value):
    tools = [Tool("f", parameters={"properties": {"v": {"type": types}}})]
    output = write_calls("qwen3-xml", [("f", {"v": "1.10"})])
    assert read("qwen3-xml", tools, output).calls == [("f", {"v": value})]


def test_a_strict_tools_call_may_lack_no_closing_tag():
    output = write_calls("qwen3-xml", [("ls", ARGUMENTS)]).replace("</parameter>\n", "", 1)
    turn = read("qwen3-xml", [replace(TOOLS[0], strict=True)], output)
    assert (turn.content, turn.calls) == (output, [])
