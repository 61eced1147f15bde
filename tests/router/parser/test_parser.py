import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.formats.events import Arguments, Call, Content, Reasoning
from router.formats.parser import Parser, dialect_named
from router.formats.parser.values import MAX_DEPTH
from router.types.conversation import Tool
from tests.router.parser.reading import DIALECTS, read
from tests.router.parser.writing import FINAL, LEADING, TEXT_FRAMING, write_calls, write_thinking

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)

PROPERTIES = {"text": {"type": "string"}, "data": {"type": ["array", "object", "number", "null"]}}
TOOLS = [Tool(name, parameters={"properties": PROPERTIES}) for name in ("ring", "ring-twice")]
FIRST = ("ring", {"text": "north", "data": [1]})
SECOND = ("ring-twice", {"text": "south"})
# A raw string has no way to hold these.
RAW_CLOSERS = ("</parameter>", "</arg_value>", "</｜DSML｜parameter>", '<|"|>')
RAW_CLOSERS += ("<parameter", "<arg_key>", "<｜DSML｜parameter", "</function>")


def fragments(dialect):
    """The pieces of a turn in the dialect, for building text that resembles one."""
    header, onward = TEXT_FRAMING.get(dialect, ("", ""))
    turn = write_thinking(dialect, "x") + header + onward + write_calls(dialect, [FIRST, SECOND])
    return sorted({*re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|[\w-]+|.|\n", turn), "\\", "'", " ", "é😀"})


def chunks_of(text):
    cuts = st.lists(st.integers(0, len(text)), max_size=6).map(sorted)
    return cuts.map(lambda at: [text[a:b] for a, b in zip([0, *at], [*at, None], strict=True)])


def random_calls(dialect):
    text = (st.lists(st.sampled_from(fragments(dialect))).map("".join) | st.text()).filter(
        lambda text: not any(closer in text for closer in RAW_CLOSERS)
    )
    number = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    inner = st.recursive(
        st.none() | st.booleans() | number | text,
        lambda item: st.lists(item) | st.dictionaries(st.sampled_from(["name", "a b", "k"]), item),
        max_leaves=5,
    )
    data = st.none() | number | st.lists(inner, max_size=2)
    arguments = st.fixed_dictionaries({}, optional={"text": text, "data": data})
    names = st.sampled_from([tool.name for tool in TOOLS])
    return st.lists(st.tuples(names, arguments), min_size=1, max_size=3)


@every_dialect
@settings(max_examples=15)
@given(data=st.data(), thinks=st.booleans(), speaks=st.booleans(), stream=st.booleans())
def test_random_calls_are_read_back(dialect, data, thinks, speaks, stream):
    calls = data.draw(random_calls(dialect))
    speaks &= dialect not in LEADING
    header, onward = TEXT_FRAMING.get(dialect, ("", "\n"))
    output = (
        write_thinking(dialect, "Hm, 1 < 2.") * thinks
        + f"{header}On it {{now}}.{onward}" * speaks
        + write_calls(dialect, calls)
    )
    turn = read(dialect, TOOLS, data.draw(chunks_of(output)), stream_arguments=stream)
    assert json.dumps(turn.calls) == json.dumps(calls)
    assert (turn.reasoning, turn.content) == ("Hm, 1 < 2." * thinks, "On it {now}." * speaks)


@every_dialect
@settings(max_examples=30)
@given(data=st.data(), reasoning_open=st.booleans(), stream=st.booleans(), bound=st.booleans())
def test_chunking_never_changes_the_result(dialect, data, reasoning_open, stream, bound):
    whole = write_calls(dialect, [FIRST, SECOND])
    at = st.integers(0, len(whole))
    piece = st.sampled_from([*fragments(dialect), " " * 40]) | st.text(max_size=3)
    piece |= at.map(lambda end: whole[:end]) | at.map(lambda start: whole[start:]) | st.just(whole)
    text = "".join(data.draw(st.lists(piece, max_size=10)))
    options = {"reasoning_open": reasoning_open, "stream_arguments": stream, "constrained": bound}
    turn = read(dialect, TOOLS, text, **options)
    assert read(dialect, TOOLS, list(text), **options) == turn
    assert read(dialect, TOOLS, data.draw(chunks_of(text)), **options) == turn
    if not stream:
        assert all(isinstance(arguments, dict) for _, arguments in turn.calls)


@every_dialect
def test_a_cut_off_call_stays_in_content(dialect):
    output = write_calls(dialect, [FIRST])
    for end in range(output.index("[1]") + 4):
        turn = read(dialect, TOOLS, output[:end])
        assert (turn.content, turn.calls) == (output[:end], [])


@every_dialect
def test_a_cut_off_call_leaves_the_one_before_it(dialect):
    output = write_calls(dialect, [FIRST, SECOND])
    turn = read(dialect, TOOLS, output[: output.index("south") + 3])
    assert (turn.calls, turn.broken) == ([FIRST], 1)
    assert re.search("ring-twice.*sou$", turn.content, re.DOTALL)
    assert "north" not in turn.content


@every_dialect
@pytest.mark.parametrize(("old", "new"), [("[1]", "[1 2]"), ("ring", "rung"), ("ring", "rings")])
def test_a_broken_or_undeclared_call_stays_in_content(dialect, old, new):
    def damaged(calls):
        return re.sub(rf"(?<!st){re.escape(old)}", new, write_calls(dialect, calls), count=1)

    turn = read(dialect, TOOLS, damaged([FIRST]))
    assert (turn.content, turn.calls) == (damaged([FIRST]), [])
    # In these, what follows has begun as text.
    if dialect not in ("pythonic", "lfm2", "chatml-function-calling"):
        turn = read(dialect, TOOLS, damaged([FIRST, SECOND]))
        assert turn.calls == [SECOND]
        assert "north" in turn.content
        assert "south" not in turn.content


@pytest.mark.parametrize("dialect", sorted({*DIALECTS} - {*LEADING, *FINAL}))
def test_text_on_both_sides_is_kept(dialect):
    header, onward = TEXT_FRAMING.get(dialect, ("", ""))
    turn = read(dialect, TOOLS, f"{header}Before. {onward}{write_calls(dialect, [FIRST])}After.")
    assert (turn.content.split(), turn.calls) == (["Before.", "After."], [FIRST])


@every_dialect
def test_a_call_drafted_in_reasoning_is_reasoning(dialect):
    draft = write_calls(dialect, [FIRST]).strip()
    turn = read(dialect, TOOLS, write_thinking(dialect, draft) + write_calls(dialect, [SECOND]))
    assert (turn.reasoning, turn.content, turn.calls) == (draft, "", [SECOND])


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_repeats_go_only_with_dedupe(dialect, stream):
    reordered = ("ring", {"data": [1], "text": "north"})
    other = ("ring", {"text": "north", "data": [2]})
    output = write_calls(dialect, [FIRST, reordered, other])
    assert len(read(dialect, TOOLS, output, stream_arguments=stream).calls) == 3
    turn = read(dialect, TOOLS, output, dedupe=True, stream_arguments=stream)
    assert (turn.calls, turn.content) == ([FIRST, other], "")


@every_dialect
def test_streamed_arguments_come_early_and_a_break_is_counted(dialect):
    output = write_calls(dialect, [FIRST]).partition("rth")[0]
    assert Parser(dialect_named(dialect), TOOLS).feed(output) == []
    parser = Parser(dialect_named(dialect), TOOLS, stream_arguments=True)
    assert parser.feed(output) == [Call(0, "ring", ""), Arguments(0, '{"text": "no')]
    assert parser.broken_calls == 0
    assert parser.finish() == [Content(output)]
    assert parser.broken_calls == 1


@every_dialect
def test_without_tools_text_passes_through_at_once(dialect):
    parser = Parser(dialect_named(dialect), [])
    for character in "Sure,  \n\n [x] {y} `z` functions.ring \t":
        assert parser.feed(character) == [Content(character)]
    assert parser.finish() == []
    output = f"  \n{write_calls(dialect, [FIRST])} \n" if dialect != "glm4" else "ring\n{} \n"
    turn = read(dialect, [], list(output))
    assert (turn.content, turn.calls) == (output, [])


@every_dialect
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_an_answer_in_json_is_never_framing(dialect, tools):
    text = write_thinking(dialect, "x") + write_calls(dialect, [("ring", {})])
    text += "".join(TEXT_FRAMING.get(dialect, ()))
    call = {"name": "ring", "parameters": {}}
    for answer in [text, [text], {"name": "ring", "age": text}, {"steps": [call]}, [call, call]]:
        output = json.dumps(answer, ensure_ascii=False)
        turn = read(dialect, tools, list(output))
        assert (turn.content, turn.reasoning, turn.calls) == (output, "", [])


def test_the_parser_says_when_it_is_inside_reasoning():
    parser = Parser(dialect_named("hermes"), [])
    steps = [(parser.feed(text), parser.reasoning) for text in ("<think>", "a", "</think>", "b")]
    assert steps == [([], True), ([Reasoning("a")], True), ([], False), ([Content("b")], False)]


@pytest.mark.parametrize(
    ("dialect", "output", "arguments"),
    [
        ("qwen", '<tool_call>\n[{"name": "ring", "arguments": {}}]\n</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "ring"}</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "ring", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ("llama3", '{"type": "function", "name": "ring", "arguments": {}}', {}),
        ("mistral", '[TOOL_CALLS]ring{"a": 1}', {"a": 1}),
        ("harmony", " to=functions.ring<|channel|>analysis<|message|>{}", {}),
        ("harmony", "<|channel|>analysis to=functions.ring json<|message|>{}", {}),
        ("functionary-v2", "all\n<|content|>\n<|from|> assistant\n<|recipient|> ring\n<|content|> {}", {}),  # noqa: E501
        ("pythonic", "[ring(a=(1, .5,), b='''x\n'y''',)]", {"a": [1, 0.5], "b": "x\n'y"}),
        ("pythonic", r"[ring(a='\x41\101\N{BELL}\d\U0001F600')]", {"a": "AA🔔\\d😀"}),
        ("glm4.5", '<tool_call>ring<arg_key>data</arg_key><arg_value>["</arg_value>"]</arg_value></tool_call>', {"data": ["</arg_value>"]}),  # noqa: E501
        ("seed-oss", "<seed:tool_call><function=ring><parameter=data>{'a': None}</parameter></function></seed:tool_call>", {"data": {"a": None}}),  # noqa: E501
    ],
)  # fmt: skip
def test_other_spellings(dialect, output, arguments):
    turn = read(dialect, TOOLS, list(output))
    assert (turn.content, turn.calls) == ("", [("ring", arguments)])


@pytest.mark.parametrize(
    "value", ["NaN", "01", "[1,]", "'a'", '"\\q"', "[" * MAX_DEPTH + "]" * MAX_DEPTH]
)
def test_only_json_that_loads_is_a_call(value):
    output = f'<tool_call>{{"name": "ring", "arguments": {{"a": {value}}}}}</tool_call>'
    turn = read("hermes", TOOLS, output)
    assert (turn.content, turn.calls) == (output, [])


def work_to_read(dialect, text):
    """Count function calls, and the characters that the parser has in hand at each feed."""
    parser = Parser(dialect_named(dialect), TOOLS)
    work = 0

    def count(*_):
        nonlocal work
        work += 1

    sys.setprofile(count)
    try:
        for character in text:
            parser.feed(character)
            work += len(parser._cursor.text)
        parser.finish()
    finally:
        sys.setprofile(None)
    return work


@every_dialect
def test_hostile_output_takes_linear_work(dialect):
    output = write_calls(dialect, [FIRST])
    opener, in_string, in_list = (output.partition(at)[0] for at in ("text", "rth", "1]"))
    for lead, unit in [
        ("", opener),
        ("", in_string),
        (in_string, "x"),
        (in_list, "["),
        (opener, " "),
    ]:
        count = 500 // len(unit)
        small, large = (work_to_read(dialect, lead + unit * n) for n in (count, 4 * count))
        assert large < 5 * small, (lead, unit)


def test_a_megabyte_argument_a_character_at_a_time():
    calls = [("ring", {"text": "x" * 2**20})]
    assert read("hermes", TOOLS, iter(write_calls("hermes", calls))).calls == calls
