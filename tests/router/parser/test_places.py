"""Where a call counts: not in a mention, and in reasoning only if that never closes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.formats.parser import dialect_named
from router.types.conversation import Tool
from tests.router.parser.reading import DIALECTS, read, read_in_any_split
from tests.router.parser.writing import FINAL, LEADING, TEXT_FRAMING, write_calls, write_thinking

TOOLS = [Tool("ls", parameters={"properties": {"path": {"type": "string"}}})]
CALL, DRAFT = ("ls", {"path": "src"}), ("ls", {"path": "docs"})
UNMARKED = [name for name in DIALECTS if not all(f.marked for f in dialect_named(name).forms)]


@pytest.mark.parametrize("dialect", UNMARKED)
@settings(max_examples=25)
@given(
    before=st.sampled_from(["I will not run ", "Try `", "No:\n", "a{b} ", "[1] ", "Run:\n```\n"]),
    after=st.sampled_from(["", "`", " for you.", "\nThat is how.", "\n```"]),
    stream=st.booleans(),
)
def test_a_mention_is_text(dialect, before, after, stream):
    header, _ = TEXT_FRAMING.get(dialect, ("", ""))
    text = before + write_calls(dialect, [CALL]) + after
    turn = read_in_any_split(dialect, TOOLS, header + text, stream_arguments=stream)
    if dialect == "deepseek-v3" and before.endswith("\n") and not after:
        assert (turn.content, turn.calls) == (before.strip(), [CALL])
    else:
        assert (turn.content, turn.calls) == (text, [])


@pytest.mark.parametrize("dialect", FINAL)
def test_after_text_a_call_starts_a_line_and_ends_the_turn(dialect):
    header, onward = TEXT_FRAMING.get(dialect, ("", "\n"))
    call = onward + write_calls(dialect, [CALL])
    assert read_in_any_split(dialect, TOOLS, f"{header}On it.{call}\n").calls == [CALL]
    for text in (f"Like so:{call}\nSee?", f"Not {call.lstrip()}"):
        turn = read_in_any_split(dialect, TOOLS, header + text)
        assert (turn.content, turn.calls) == (text, [])
    assert read(dialect, TOOLS, f"{header}Like so:{call}", cut_off=True).calls == []


@pytest.mark.parametrize("dialect", [*LEADING, "deepseek-v3", "glm4"])
def test_a_continued_message_is_past_its_start(dialect):
    output = write_calls(dialect, [CALL])
    assert read(dialect, TOOLS, output, begun="I will not run ").content == output
    assert read(dialect, TOOLS, output, begun="<think>Hm.</think>\n").calls == [CALL]


@pytest.mark.parametrize("dialect", ["llama3", "pythonic"])
def test_a_marker_opens_a_call_after_text(dialect):
    turn = read(dialect, TOOLS, f"On it. <|python_tag|>{write_calls(dialect, [CALL])}")
    assert (turn.content, turn.calls) == ("On it.", [CALL])


def unclosed(dialect, text):
    return write_thinking(dialect, "\0").partition("\0")[0] + text


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_ends_unclosed_reasoning_counts(dialect, stream):
    thoughts = f"Perhaps\n{write_calls(dialect, [DRAFT])}\nor better:"
    text = f"{thoughts}\n{write_calls(dialect, [CALL])}\n"
    for output, is_open in ((unclosed(dialect, text), False), (text, True)):
        options = {"reasoning_open": is_open, "stream_arguments": stream}
        turn = read_in_any_split(dialect, TOOLS, output, **options)
        assert (turn.reasoning, turn.content, turn.calls) == (thoughts, "", [CALL])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reasoning_that_a_limit_cut_off_is_all_reasoning(dialect):
    text = f"Perhaps\n{write_calls(dialect, [DRAFT])}"
    turn = read_in_any_split(dialect, TOOLS, unclosed(dialect, text), cut_off=True)
    assert (turn.reasoning, turn.content, turn.calls) == (text, "", [])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_that_text_follows_in_unclosed_reasoning_is_content(dialect):
    text = f"So:\n{write_calls(dialect, [CALL])}\nNo, better not."
    turn = read_in_any_split(dialect, TOOLS, unclosed(dialect, text))
    assert (turn.reasoning, turn.content, turn.calls) == (text, text[4:].lstrip(), [])


@pytest.mark.parametrize("dialect", ["hermes", "qwen3-xml", "kimi-k2", "llama3"])
def test_a_broken_call_in_unclosed_reasoning_is_content(dialect):
    broken = write_calls(dialect, [CALL]).partition("rc")[0]
    turn = read_in_any_split(dialect, TOOLS, unclosed(dialect, f"So:\n{broken}"))
    assert (turn.content, turn.calls, turn.broken) == (broken, [], 1)
    closed = read(dialect, TOOLS, write_thinking(dialect, broken) + "No.")
    assert (closed.reasoning, closed.content, closed.broken) == (broken, "No.", 0)
