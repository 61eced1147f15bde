import json
from dataclasses import replace

import jsonschema
import pytest

from cluster.errors import RequestError
from router.formats.parser import dialect_named
from router.grammar.calls import MAX_TOOLS_AFTER_TEXT
from router.types.conversation import Constraint, Tool, ToolChoice
from tests.router.grammar.walking import VOCABULARIES, allows, grammar_for, walk
from tests.router.parser.reading import DIALECTS, read
from tests.router.parser.writing import LEADING, TEXT_FRAMING, write_calls

REQUIRED = ToolChoice("required")
SEEDS = range(3)


def tool(name, properties, required=None, strict=False, **keywords):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required, **keywords}
    return Tool(name, parameters=schema, strict=strict)


BOOK = tool(
    "book",
    {
        "station": {"type": "string"},
        "hours": {"type": "integer", "minimum": 1, "maximum": 48},
        "size": {"enum": ["small", "extra large", 3, None]},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}\d\d$"},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 9}, {"type": "null"}]},
        "floor": {"type": ["string", "integer"], "minimum": 100},
    },
    required=["station", "hours"],
    strict=True,
)
PLAN = tool(
    "book-plan",
    {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "day": {"type": "string", "format": "date"},
        "paid": {"type": "boolean"},
        "extra": {},
    },
    required=["stops", "paid"],
    **{
        "$defs": {
            "stop": {
                "type": "object",
                "properties": {"at": {"type": "string"}, "next": {"$ref": "#/$defs/stop"}},
                "required": ["at"],
                "additionalProperties": False,
            }
        }
    },
)
COUNT = Tool("count", parameters={"additionalProperties": {"type": "integer"}})
TOOLS = [BOOK, PLAN, COUNT, Tool("ping")]
BOOKING = ("book", {"station": "Pier 4", "hours": 2})


def checked_calls(turn, tools):
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in tools}
    for name, arguments in turn.calls:
        jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())
    return turn.calls


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_required_calls_are_valid_once_parsed(dialect, vocabulary):
    grammar = grammar_for(dialect, TOOLS, REQUIRED, vocabulary=vocabulary, may_reason=True)
    for seed in SEEDS:
        text = walk(grammar, dialect, f"{dialect}{vocabulary}{seed}", vocabulary)
        turn = read(dialect, TOOLS, text)
        assert checked_calls(turn, TOOLS), text
        assert turn.content == "", text


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("wanted", [BOOK, PLAN], ids=lambda tool: tool.name)
def test_a_named_tool_is_called_once_after_open_reasoning(dialect, wanted):
    choice = ToolChoice("required", wanted.name)
    grammar = grammar_for(dialect, TOOLS, choice, may_reason=True, reasoning_open=True)
    for seed in SEEDS:
        text = walk(grammar, dialect, f"{dialect}{seed}")
        turn = read(dialect, TOOLS, text, reasoning_open=True)
        assert [name for name, _ in checked_calls(turn, TOOLS)] == [wanted.name], text
        assert turn.content == "", text


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_models_own_spelling_is_allowed_and_parallel_limits_it(dialect, vocabulary):
    call = ("book", {"hours": 2, "station": "Pier 4"}) if dialect == "gemma4" else BOOKING
    one, two = write_calls(dialect, [call]), write_calls(dialect, [call, ("ping", {})])
    several = grammar_for(dialect, TOOLS, REQUIRED, vocabulary=vocabulary)
    single = grammar_for(dialect, TOOLS, ToolChoice("required", parallel=False), None, vocabulary)
    assert allows(several, one, vocabulary)
    assert allows(single, one, vocabulary)
    assert allows(several, two, vocabulary) != dialect_named(dialect).one_call
    assert not allows(single, two, vocabulary)


@pytest.mark.parametrize("vocabulary", ["plain", "special"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_strict_tool_leaves_text_free_and_holds_calls(dialect, vocabulary):
    grammar = grammar_for(dialect, TOOLS, vocabulary=vocabulary, may_reason=True)
    header, onward = TEXT_FRAMING.get(dialect, ("", "\n"))
    prose = header + 'I could book [a] <b> {"name": "Bo"}.'
    good, bad = (write_calls(dialect, [call]) for call in [("ping", {}), ("book", {"hours": 99})])
    assert allows(grammar, prose, vocabulary)
    for lead in [""] if dialect in LEADING else ["", prose + onward]:
        assert allows(grammar, lead + good, vocabulary)
        assert not allows(grammar, lead + bad, vocabulary)
    if allows(grammar, header + bad, vocabulary):
        assert read(dialect, TOOLS, header + bad).calls == []
    for seed in SEEDS:
        text = walk(grammar, dialect, seed, vocabulary, temptations=[bad, onward + bad])
        turn = read(dialect, TOOLS, text)
        checked_calls(turn, TOOLS)
        assert turn.broken == 0, text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_auto_with_a_constraint_allows_calls_or_the_answer(dialect):
    schema = tool("", {"name": {"type": "string"}}, additionalProperties=False).parameters
    grammar = grammar_for(dialect, TOOLS, constraint=Constraint("json_schema", schema, "format"))
    header, _ = TEXT_FRAMING.get(dialect, ("", ""))
    assert allows(grammar, header + '{"name": "bookish"}')
    assert allows(grammar, write_calls(dialect, [("ping", {})]))
    assert not allows(grammar, header + "Hello")
    for seed in SEEDS:
        text = walk(grammar, dialect, seed)
        turn = read(dialect, TOOLS, text, constrained=True)
        if not checked_calls(turn, TOOLS):
            jsonschema.validate(json.loads(turn.content), schema)


@pytest.mark.parametrize("dialect", ["qwen3-xml", "glm4.5", "seed-oss", "minimax-m2"])
@pytest.mark.parametrize("value", ["12 Main St", 120, "nullable", None, [1], "a < b"])
def test_unquoted_values_of_a_union_all_stay_possible(dialect, value):
    tools = [tool("f", {"v": {"type": ["string", "integer", "null", "array"], "minimum": 100}})]
    grammar = grammar_for(dialect, tools, REQUIRED)
    assert allows(grammar, write_calls(dialect, [("f", {"v": value})]))
    assert not allows(grammar, write_calls(dialect, [("f", {"v": "12"})]))


@pytest.mark.parametrize("dialect", ["hermes", "llama3", "pythonic", "deepseek-v3"])
@pytest.mark.parametrize("count", [MAX_TOOLS_AFTER_TEXT, 128])
def test_many_strict_tools_stay_within_the_budget_for_a_mask(dialect, count):
    verbs = ["get", "list", "create", "search", "update", "delete", "send", "read"]
    names = [f"{verbs[i % 8]}_calendar_event_{i}" for i in range(count)]
    grammar = grammar_for(dialect, [Tool(name, strict=True) for name in names], may_reason=True)
    call = write_calls(dialect, [(names[-1], {})])
    assert allows(grammar, call)
    assert allows(grammar, 'See [get] and {"name": "get"}.')
    assert allows(grammar, f"Now:\n{call}") == (dialect != "deepseek-v3" or count < 128)


def test_nothing_to_constrain_gives_no_grammar():
    assert grammar_for("hermes", [PLAN], only_if_asked=True) is None
    assert grammar_for("hermes", [BOOK], ToolChoice("none"), may_reason=True) is None
    assert grammar_for("harmony") is None


@pytest.mark.parametrize("dialect", ["hermes", "llama3", "pythonic", "gemma4", "qwen3-xml"])
def test_names_keys_and_words_stay_text(dialect):
    word = '" | /.*/ \\\nstart: <[2]> }<tool_call>\x7f😀'
    name = word if dialect in ("hermes", "llama3") else "f"
    key = "a | /x/ \\ #" if dialect == "qwen3-xml" else word
    tools = [tool(name, {key: {"const": word}})]
    grammar = grammar_for(dialect, tools, ToolChoice("required", name), vocabulary="special")
    turn = read(dialect, tools, walk(grammar, dialect, 0, "special"))
    assert turn.calls == [(name, {key: word})]


@pytest.mark.parametrize(
    ("dialect", "bad", "words"),
    [
        ("hermes", tool("f", {"a": {"uniqueItems": True}}), "'f'.*#/properties/a.*uniqueItems"),
        ("hermes", Tool("f", parameters={"type": "string"}), "arguments are an object"),
        ("pythonic", Tool("f(x"), "letters, digits"),
        ("pythonic", tool("f", {"a": {}}, minProperties=1), "minProperties"),
        ("pythonic", tool("f", {f"k{i}": {} for i in range(900)}), "too large"),
        ("qwen3-xml", tool("f", {"a>b": {}}), "'a>b'"),
        ("qwen3-xml", tool("f", {"a": {"const": "</parameter>"}}), "no way to write"),
        ("glm4.5", tool("f", {"a": {"type": "string", "format": "ipv6"}}), "'a'.*format"),
    ],
)
def test_what_cannot_be_enforced_is_named(dialect, bad, words):
    with pytest.raises(RequestError, match=words) as caught:
        grammar_for(dialect, [replace(bad, strict=True)], REQUIRED)
    assert caught.value.param == "tools"


@pytest.mark.parametrize("tools", [[], [BOOK]])
def test_a_required_tool_must_be_declared(tools):
    with pytest.raises(RequestError, match="'ping'") as caught:
        grammar_for("hermes", tools, ToolChoice("required", "ping"))
    assert caught.value.param == "tool_choice"
