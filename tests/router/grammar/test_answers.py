import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import RequestError
from router.grammar.lark import MAX_SOURCE
from router.types.conversation import Constraint
from tests.router.grammar.walking import allows, grammar_for, walk
from tests.router.parser.reading import DIALECTS, read

SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "tags": {"$ref": "#/definitions/tags"}},
    "required": ["text", "tags"],
    "additionalProperties": False,
    "definitions": {"tags": {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 3}},
}


def constrained(kind, value, dialect="hermes", **options):
    return grammar_for(dialect, constraint=Constraint(kind, value, "the_field"), **options)


@pytest.mark.parametrize("vocabulary", ["plain", "special"])
@pytest.mark.parametrize("reasoning_open", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_schema_holds_after_reasoning(dialect, reasoning_open, vocabulary):
    options = {"vocabulary": vocabulary, "may_reason": True, "reasoning_open": reasoning_open}
    grammar = constrained("json_schema", SCHEMA, dialect, **options)
    for seed in range(2):
        text = walk(grammar, dialect, f"{dialect}{seed}", vocabulary)
        for flag in (False, True):
            turn = read(dialect, [], text, reasoning_open=reasoning_open, constrained=flag)
            jsonschema.validate(json.loads(turn.content), SCHEMA)
            assert text.endswith(turn.content)


@pytest.mark.parametrize("dialect", ["hermes", "harmony"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"^ \d{2}/[a-c]+$", r" [0-9]{2}/[a-c]+"),
        ("regex", "", ""),
        ("grammar", 'start: "a<|im_start|>"', r"a<\|im_start\|>"),
        ("choice", ["yes", "yes, sir", "<|end|>"], r"yes|yes, sir|<\|end\|>"),
        ("grammar", 'root ::= "(" n ("+" n)* ")"\nn ::= [0-9]', r"\(\d(\+\d)*\)"),
        ("grammar", 'start: r1 T2 // ends in a comment }\nr1: "a"\nT2: /b+/', "ab+"),
    ],
)
def test_other_constraints_hold(dialect, kind, value, pattern):
    grammar = constrained(kind, value, dialect, may_reason=True)
    for seed in range(6):
        turn = read(dialect, [], walk(grammar, dialect, seed), constrained=True)
        assert re.fullmatch(pattern, turn.content)


def test_thinking_is_allowed_only_where_the_model_may_think():
    thought = '<think>\nHm.\n</think>\n\n{"a": 1}'
    any_object = {"type": "object"}
    assert allows(constrained("json_schema", any_object, may_reason=True), thought)
    assert not allows(constrained("json_schema", any_object), thought)
    assert not allows(constrained("json_schema", any_object, reasoning_open=True), '{"a": 1}')


def test_harmony_needs_its_header():
    grammar = constrained("choice", ["a"], "harmony", vocabulary="special")
    assert allows(grammar, "<|channel|>final<|message|>a", "special")
    assert not allows(grammar, "a", "special")


@pytest.mark.parametrize("gap", [" " * 3, "\n" * 3, "\t"])
def test_whitespace_is_bounded_whatever_the_schema_asks_for(gap):
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    grammar = constrained("json_schema", schema, may_reason=True)
    parts = ["<think>x</think>", "{", '"a"', ":", "[", "1", ",", "2", "]", "}"]
    assert allows(grammar, "".join(parts))
    for at in range(len(parts) + 1):
        assert not allows(grammar, "".join([*parts[:at], gap, *parts[at:]]))


@given(st.text('"\\/|*()[]{}#%<>\n\r\x00\x7f é😀a', min_size=1, max_size=12))
def test_a_choice_or_an_escaped_pattern_is_only_itself(text):
    pattern = "".join(f"\\{c}" if c in "\\|*()[]{}" else c for c in text)
    for grammar in (constrained("choice", [text]), constrained("regex", pattern)):
        assert walk(grammar, "hermes", 0) == text


def test_a_definition_is_written_once_however_its_pointer_is_spelled():
    pointers = ["#/$defs/a", "#/%24defs/a", "#/$defs/%61"]
    schema = {"anyOf": [{"$ref": p} for p in pointers], "$defs": {"a": {"const": "needle"}}}
    grammar = constrained("json_schema", schema)
    assert grammar.count("needle") == 1
    assert allows(grammar, '"needle"')


def chain(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("json_schema", {"items": {"properties": {"a": {"not": {}}}}}, "#/items/properties/a.*not"),
        ("json_schema", {"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json_schema", {"items": {"$ref": "#/$defs/gone"}}, r"#/items.*#/\$defs/gone"),
        ("json_schema", {"$ref": "file:///schema.json"}, "file:///schema.json"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ("json_schema", {"type": "string", "format": "colour"}, "colour"),
        ("json_schema", {"$ref": "#"}, "requires itself"),
        (
            "json_schema",
            {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
            "requires itself",
        ),
        ("json_schema", {"properties": 3}, "properties"),
        ("json_schema", False, "Unsatisfiable"),
        ("json_schema", "object", "JSON object"),
        ("json_schema", nested(60), "levels deep"),
        ("json_schema", {"description": "x" * MAX_SOURCE}, "too large"),
        ("json_schema", {"items": {"maxItems": 10**6}}, "#/items, maxItems"),
        ("json_schema", chain(500), "levels in all"),
        ("grammar", "start: " + "".join(f"a{i}\na{i}: " for i in range(4000)) + '"a"', "colons"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a)|(b", "unopened group"),
        ("regex", "a\\", "backslash"),
        ("regex", "\ud800", "surrogate"),
        ("choice", [], "one or more"),
        ("choice", ["a", 1], "int"),
        ("grammar", "just words", "neither Lark"),
        ("grammar", 'start: "a"\n}\nr9: %lark {\nstart: "b"', "cannot be enforced"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: start "a"', "no output"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_named(kind, value, words):
    with pytest.raises(RequestError, match=words) as caught:
        constrained(kind, value)
    assert caught.value.param == "the_field"
    assert "\n" not in str(caught.value)
