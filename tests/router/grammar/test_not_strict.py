"""A schema that is not strict is enforced as far as it can be, and a strict one whole or not."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import RequestError
from router.types.conversation import Constraint, Tool, ToolChoice
from tests.router.grammar.test_answers import chain, nested
from tests.router.grammar.walking import allows, grammar_for
from tests.router.parser.writing import write_calls

KINDS = ["hermes", "pythonic", "gemma4", "qwen3-xml", "deepseek-v3.2"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# What llguidance refuses, a value that fits, and one that the rest of the schema rules out.
CASES = {
    "path": ({**STRING, "format": "path", "minLength": 3}, "a/b", ""),
    "starts-with": ({**STRING, "format": "starts_with", "pattern": "^ab.*"}, "abc", "cab"),
    "look-ahead": ({**STRING, "pattern": "^(?!x).*$", "maxLength": 3}, "abc", "abcd"),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
    "record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        {"b": 1, "a": 2},
        {"a": "x"},
    ),
    "one-of": ({"oneOf": [having(a=STRING), having(b=STRING)]}, {"b": "x"}, {"c": "x"}),
    "not": ({**INTEGER, "not": {"const": 3}, "maximum": 5}, 4, 6),
    "if": ({**having(a=INTEGER), "if": having(a={"const": 1}), "then": {}}, {"a": 1}, {}),
    "tuple": (
        {"type": "array", "prefixItems": [INTEGER, STRING], "minItems": 2, "contains": STRING},
        [1, "a"],
        [1],
    ),
    "all-of": (
        {"allOf": [having(a=INTEGER), having(b=STRING)], "unevaluatedProperties": False},
        {"b": "x", "a": 1},
        {"a": 1},
    ),
    "long": ({"type": "array", "items": INTEGER, "maxItems": 10**6}, [1] * 3, [None]),
}


@pytest.mark.parametrize("dialect", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_a_tool_keeps_what_can_be_enforced(dialect, case):
    schema, good, bad = CASES[case]
    tool = Tool("save", parameters=having(v=schema))
    jsonschema.validate({"v": good}, tool.parameters)
    for tools, mode in (
        ([tool], "auto"),
        ([tool], "required"),
        ([tool, Tool("f", strict=True)], "auto"),
    ):
        grammar = grammar_for(dialect, tools, ToolChoice(mode))
        assert allows(grammar, write_calls(dialect, [("save", {"v": good})]))
        assert not allows(grammar, write_calls(dialect, [("save", {"v": bad})]))
    with pytest.raises(RequestError, match="'save' cannot be enforced"):
        grammar_for(dialect, [Tool("save", parameters=tool.parameters, strict=True)])


@pytest.mark.parametrize("case", CASES)
def test_an_answer_keeps_what_can_be_enforced(case):
    schema, good, bad = CASES[case]
    grammar = grammar_for("hermes", constraint=Constraint("json_schema", schema, "f", strict=False))
    assert allows(grammar, json.dumps(good))
    assert not allows(grammar, json.dumps(bad))


def test_a_strict_tool_is_whole_beside_one_that_is_not():
    loose = Tool("save", parameters=having(v=CASES["set"][0]))
    strict = Tool("f", parameters={**having(a=INTEGER), "maxProperties": 1}, strict=True)
    grammar = grammar_for("hermes", [loose, strict])
    assert allows(grammar, write_calls("hermes", [("f", {"a": 1})]))
    assert not allows(grammar, write_calls("hermes", [("f", {"a": 1, "b": 2})]))


def test_what_is_no_schema_is_refused_only_where_a_grammar_was_asked_for():
    tools = [Tool("save", parameters={"properties": 3})]
    assert allows(grammar_for("hermes", tools), write_calls("hermes", [("save", {"a": 1})]))
    with pytest.raises(RequestError, match="properties"):
        grammar_for("hermes", tools, ToolChoice("required"))
    with pytest.raises(RequestError, match="properties"):
        grammar_for("hermes", constraint=Constraint("json_schema", {"properties": 3}, "f", False))


WIDE = {f"k{i}": INTEGER for i in range(1500)}


@pytest.mark.parametrize("dialect", KINDS)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (having(v=nested(200)), {"v": [[]]}),
        ({**chain(900), "properties": {"v": {"$ref": "#/$defs/0"}}}, {"v": [[1]]}),
        ({"properties": WIDE, "additionalProperties": False}, {"k1400": 1, "k0": 2}),
        ({"$ref": "#"}, {"a": 1}),
        (having(v={"$ref": "#/$defs/gone"}), {"v": 1}),
        (having(v={**INTEGER, "nullable": True}), {"v": None}),
        (having(v={"type": "int"}), {"v": 1}),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, {"x1": 1}),
        ({"type": "object"}, {"a b": 1}),
    ],
    ids=range(9),
)
def test_a_schema_past_the_limits_still_gives_a_grammar(dialect, schema, arguments):
    grammar = grammar_for(dialect, [Tool("f", parameters=schema)])
    assert allows(grammar, write_calls(dialect, [("f", arguments)]))


KEYWORDS = """type properties required additionalProperties patternProperties items prefixItems enum
const $ref anyOf oneOf allOf minItems maxItems minLength maxLength pattern format minimum maximum
multipleOf nullable a"""
SCALARS = [None, True, False, 0, 2, -1, 1.5, "a", "(", "#", "string", "object", "array", "integer"]
JUNK = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("dialect", KINDS)
@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=4))
def test_no_schema_makes_auto_fail(dialect, junk):
    tools = [Tool("f", parameters=junk), Tool("g", parameters=having(v=junk))]
    for beside in ([], [Tool("h", strict=True)]):
        assert allows(grammar_for(dialect, tools + beside), "Hello")
