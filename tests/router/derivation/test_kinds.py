"""Each kind of syntax, in markers that no model has."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import ModelError, RequestError
from router.formats.parser import write_calls
from router.formats.parser.dialect import MARKER
from router.grammar import build_grammar
from router.types.conversation import Tool, ToolCall, ToolChoice
from tests.router.derivation.templates import TEMPLATES, template
from tests.router.derivation.turns import (
    BOOKING,
    TOOLS,
    grammar_allows,
    outputs,
    parsed,
    refused_by_grammars,
    round_trips,
    tokenizer_with,
)
from tests.router.formats.conversations import BELL, render, templated, user
from tests.router.grammar.walking import new_matcher

KEYS = (*BOOKING, "at", "wait", "qc")
kinds = pytest.mark.parametrize("kind", TEMPLATES)
words = st.lists(
    st.from_regex(r"[j-y]{3}(_[a-z]{2})?", fullmatch=True), min_size=8, max_size=8, unique=True
)


def dialect_of(kind):
    return templated(template(kind)).dialect


@kinds
@settings(max_examples=4)
@given(words)
def test_turns_parse_back_whatever_the_markers_are(kind, words):
    chat_format = templated(template(kind, words))
    assert (chat_format.dialect.name, chat_format.dialect_problem) == ("derived", "")
    assert chat_format.dialect.ends_of_turn == (f"<|{words[-1]}|>",)
    assert chat_format.can_reason
    assert round_trips(chat_format)


@kinds
def test_the_grammars_allow_the_templates_turns(kind):
    assert refused_by_grammars(templated(template(kind))) == []


@kinds
def test_a_call_that_we_write_parses_back(kind):
    dialect = dialect_of(kind)
    calls = [("book", BOOKING), ("book_list", {})]
    text = write_calls(
        dialect, [ToolCall("a1", name, json.dumps(values)) for name, values in calls]
    )
    assert parsed(dialect, text).calls == calls


def random_output(grammar, tokenizer, framing, seed):
    """A walk under the mask, which ends a value whenever it can, half of the time."""
    rng, guidance = random.Random(seed), tokenizer.guidance()
    closers = [*sorted(filter(None, framing)), *"\"']})", "]]></qb>"]
    closers += (f"{prefix}</{key}>" for key in KEYS for prefix in ("", "<|qd|>"))
    pieces = [tokenizer.encode_rendered(text) for text in closers]
    matcher, tokens = new_matcher(grammar, guidance), []
    while not matcher.is_accepting():
        assert len(tokens) < 30_000, b"".join(map(tokenizer.bytes_of, tokens))[-300:]
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        fitting = [piece for piece in pieces if matcher.validate_tokens(piece) == len(piece)]
        ascii_only = [t for t in np.flatnonzero(mask) if tokenizer.bytes_of(t).isascii()]
        step = [int(rng.choice(ascii_only))]
        step = rng.choice(fitting) if fitting and rng.random() < 0.5 else step
        assert matcher.consume_tokens(step)
        tokens += step
    return b"".join(map(tokenizer.bytes_of, tokens)).decode()


@kinds
@pytest.mark.parametrize("special", [False, True])
def test_whatever_a_required_call_may_be_is_valid(kind, special):
    dialect, tool = dialect_of(kind), replace(TOOLS[0], strict=True)
    tokenizer = tokenizer_with(dialect.markers if special else frozenset())
    options = {"may_reason": False, "reasoning_open": False, "tokenizer": tokenizer}
    grammar = build_grammar(None, [tool], ToolChoice("required"), dialect=dialect, **options)
    for seed in range(3):
        text = random_output(grammar, tokenizer, dialect.framing | dialect.markers, seed)
        turn = parsed(dialect, [text], tools=[tool])
        assert turn.calls, text
        assert not turn.content, text
        for _, arguments in turn.calls:
            jsonschema.validate(arguments, tool.parameters)


@pytest.mark.parametrize(
    ("kind", "own", "other"),
    [
        ("tags round keys", "</qb><qc>", "</qb>\n<qc>"),
        ("tags with Python's values", "False", "false"),
        ("an object", '"qc"', '"arguments"'),
    ],
)
def test_a_forced_call_is_spelled_as_the_template_spells_it(kind, own, other):
    chat_format = templated(template(kind))
    _, call, _ = outputs(chat_format)
    misspelled = replace(call, text=call.text.replace(own, other, 1))
    assert grammar_allows(chat_format.dialect, call, "required", special=True)
    assert not grammar_allows(chat_format.dialect, misspelled, "required", special=True)
    assert parsed(chat_format.dialect, [misspelled.text]) == call.expected


def test_a_recipient_and_a_call_must_name_the_same_tool():
    text = 'book_list<|qd|>{"name":"book","qe":{}}'
    turn = parsed(dialect_of("messages with a type"), text)
    assert (turn.calls, turn.content) == ([], text)


NESTED = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "row": {"$ref": "#/$defs/row"},
    },
    "$defs": {"row": {"type": "object", "properties": {"qc": {"type": "string"}}}},
}


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        ("<text> <b>1</b>\n</text>", {"text": " <b>1</b>\n"}),
        ("<text></text><rows></rows><row>\n</row>", {"text": "", "rows": [], "row": {}}),
        ("<rows>\n <qc><qc>7</qc></qc>\n</rows>", {"rows": [{"qc": "7"}]}),
        ("<other><qc>7</qc><qc>x</qc></other>", {"other": [7, "x"]}),
        ("<text>a</text><text>b</text>", None),
        ("<rows><qc></qc><row></row></rows>", None),
        ("<row><qc>7</row>", None),
        ("<a>" * 200 + "</a>" * 200, None),
    ],
)
def test_nested_elements_get_their_types_from_the_schema(inside, expected):
    text = f'<qa name="f">{inside}</qa>'
    for chunks in [text], text:
        turn = parsed(dialect_of("nested elements"), chunks, tools=[Tool("f", None, NESTED)])
        assert (turn.calls, turn.content) == (([("f", expected)], "") if expected else ([], text))


@pytest.mark.parametrize(
    ("kind", "part", "damaged", "cause"),
    [
        ("an object", '", "qc"', ', "qc"', "JSON that is not valid"),
        ("an object", '", "qc"', '", "extra": true, "qc"', "the unknown key 'extra'"),
        ("tags round keys", "</qa>", "", "no tag that closes a call"),
        ("tags round keys", "{{ v if", "{{ v | e if", "does not parse back"),
    ],
)
def test_a_failed_proof_refuses_tools_and_still_splits_reasoning(kind, part, damaged, cause):
    chat_format = templated(template(kind).replace(part, damaged))
    with pytest.raises(RequestError, match=f"{cause}.*Set tool_parser"):
        render(chat_format, user("Hi"), tools=[BELL])
    turn = parsed(chat_format.dialect, "<qg>Hm.</qg>Yes.", tools=())
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")


def test_tool_parser_names_the_calls_and_the_template_the_reasoning():
    chat_format = templated(template("an object"), "hermes")
    turn = parsed(chat_format.dialect, '<qg>Hm.</qg><tool_call>{"name": "book_list"}</tool_call>')
    assert (turn.reasoning, turn.calls) == ("Hm.", [("book_list", {})])
    assert "though it does not read calls" in chat_format.dialect_reason


@settings(max_examples=150)
@given(st.sampled_from(sorted(TEMPLATES)), st.data())
def test_a_template_with_any_marker_missing_is_proved_or_refused(kind, data):
    source = template(kind)
    markers = sorted(set(MARKER.findall(source)) | {'"', ", ", "{{ k }}", "{{ c.function.name }}"})
    damaged = source.replace(
        data.draw(st.sampled_from(markers)), data.draw(st.sampled_from(["", " "]))
    )
    try:
        chat_format = templated(damaged)
    except ModelError:
        return
    assert chat_format.dialect_problem or all(held for _, held in chat_format.proof)


def test_punctuation_after_an_answer_is_not_taken_for_framing():
    source = template("an object").replace("{% endif %}<|qh|>", ".{% endif %}<|qh|>")
    assert parsed(templated(source).dialect, "One. Two.", tools=()).content == "One. Two."
