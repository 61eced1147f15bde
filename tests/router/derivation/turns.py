"""Turns that the derivation has never seen, as a template writes them, and the checks on them."""

import json
from dataclasses import dataclass, replace
from functools import cache

import tokenizers

from router.formats.derivation.calls import shown
from router.formats.derivation.proof import Example, Parsed, parse
from router.formats.derivation.samples import Samples
from router.grammar import build_grammar
from router.tokenizer.huggingface import HuggingFaceTokenizer
from router.types.conversation import Tool, ToolCall, ToolChoice
from tests.router.grammar.walking import new_matcher

THOUGHT, ANSWER = "The pier is\nto the east.", "Take the 9:15 ferry, or f(x) = {1, 2}."


def _schema(properties):
    described = {key: {**schema, "description": "It."} for key, schema in properties.items()}
    return {"type": "object", "properties": described, "required": list(properties)}


STOP = _schema({"at": {"type": "string"}, "wait": {"type": "integer"}})
BOOKING = {
    "cabin": False,
    "code": "007",
    "fare": 12.5,
    "names": ["Ada", "Bo Li"],
    "note": "Two bikes, 1 < 2 & more",
    "stop": {"at": "Pier 4", "wait": 3},
}
PARAMETERS = _schema(
    {
        "cabin": {"type": "boolean"},
        "code": {"type": "string"},
        "fare": {"type": "number"},
        "names": {"type": "array", "items": {"type": "string"}},
        "note": {"type": "string"},
        "stop": STOP | {"additionalProperties": False},
    }
)
TOOLS = (Tool("book", "Books.", PARAMETERS), Tool("book_list", "Lists.", _schema({})))


@cache
def tokenizer_with(markers):
    """A token for each byte, and a special one for each marker."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    letters = {letter: number for number, letter in enumerate(sorted(bytewise.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = bytewise(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<the end>", *sorted(markers)])
    return HuggingFaceTokenizer(backend, None, [backend.token_to_id("<the end>")])


@dataclass(frozen=True)
class Output:
    text: str
    reasoning_open: bool
    expected: Parsed


def outputs(chat_format):
    """An answer, then one and two calls. Each has reasoning if the template writes it."""
    writer, dialect = chat_format.with_tools, chat_format.dialect
    samples = Samples(writer.write, writer.abilities)
    calls = [("book", BOOKING), ("book_list", {})]
    turns = [[]]
    if writer.abilities.calls:
        turns += [calls[:1], calls] if writer.abilities.parallel_calls else [calls[:1], calls[1:]]
    for made in turns:
        ids = [
            f"functions.{name}:{at}" if writer.abilities.ids == "numbered" else f"a1b2c3d4{at}"
            for at, (name, _) in enumerate(made)
        ]
        sent = [ToolCall(id_, n, json.dumps(a)) for id_, (n, a) in zip(ids, made, strict=True)]
        content = "" if made else ANSWER
        turn = samples.turn(*sent, content=content, reasoning=THOUGHT)
        text = shown(turn, "book" if made else ANSWER)
        if not made and THOUGHT not in text:  # A last turn may be left open for thinking.
            text = (turn.followed or text).partition(ANSWER)[0] + text[text.index(ANSWER) :]
        expected = Parsed(THOUGHT * (THOUGHT in text), content, made)
        yield Output(*Example("", text, expected).output(dialect), expected)


def parsed(dialect, chunks, reasoning_open=False, tools=TOOLS):
    return parse(dialect, tools, chunks, reasoning_open=reasoning_open)


def round_trips(chat_format):
    return not chat_format.dialect_problem and all(
        parsed(chat_format.dialect, chunks, output.reasoning_open) == output.expected
        for output in outputs(chat_format)
        for chunks in ([output.text], output.text)
    )


def grammar_allows(dialect, output, mode, *, special):
    """`mode` is auto, required or strict. With `special`, the markers are special tokens."""
    tokenizer = tokenizer_with(dialect.markers if special else frozenset())
    grammar = build_grammar(
        None,
        [replace(tool, strict=mode == "strict") for tool in TOOLS],
        ToolChoice("required" if mode == "required" else "auto"),
        dialect=dialect,
        may_reason=True,
        reasoning_open=output.reasoning_open,
        tokenizer=tokenizer,
    )
    # The prompt has the whitespace before a turn, unless that is a header.
    text, headers = output.text, dialect.headers
    text = text if text.startswith((" to=", *headers.answer)) else text.lstrip()
    text = text if headers.last and text.endswith(headers.last) else text.rstrip()
    matcher, tokens = new_matcher(grammar, tokenizer.guidance()), tokenizer.encode_rendered(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def refused_by_grammars(chat_format):
    return [
        (mode, special, output.text)
        for output in outputs(chat_format)
        for mode in ("auto", "strict", "required")[: 2 + bool(output.expected.calls)]
        for special in (False, True)
        if not grammar_allows(chat_format.dialect, output, mode, special=special)
    ]
