"""A free-text tool's grammar, as a pattern and in each kind of dialect."""

import json
import re
from itertools import product

import lark
import pytest

from cluster.errors import RequestError
from router.api.common.tools import TextGrammar, text_tool
from router.grammar.text_format import pattern_of
from tests.router.grammar.test_not_strict import KINDS
from tests.router.grammar.walking import allows, grammar_for
from tests.router.parser.writing import write_calls

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?
edit: "file: " /(.+)/ LF line+ -> file
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = """
start: sum
sum: sum "+" atom | atom
atom: INT | "(" sum ")"
%import common.INT
%ignore " "
"""
LISTS = """
start: items [TAIL]
items: "a"i ~ 1..2 | "0".."1" "+" items |
TAIL: ")" "("*
"""


def grammar_with(definition, dialect="hermes", syntax="lark"):
    tool = text_tool("edit", None, TextGrammar(syntax=syntax, definition=definition))
    return grammar_for(dialect, [tool])


@pytest.mark.parametrize(("definition", "alphabet"), [(SUMS, "1+() "), (LISTS, "aA0+)(")])
def test_the_pattern_takes_what_lark_takes(definition, alphabet):
    parser, pattern = lark.Lark(definition), re.compile(pattern_of(definition))
    for text in ("".join(each) for n in range(5) for each in product(alphabet, repeat=n)):
        try:
            parsed = bool(parser.parse(text))
        except lark.LarkError:
            parsed = False
        assert bool(pattern.fullmatch(text)) == parsed, text


@pytest.mark.parametrize("dialect", KINDS)
@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        (EDITS, "*** Begin\nfile: a.py\n+print(é\\n)\n-\n*** End", "*** Begin\n*** End"),
        (SUMS, "((((1 + 2))))" + "+3" * 40, "(1"),
        ("start: ESCAPED_STRING\n%import common.ESCAPED_STRING", r'"a\"b"', '"a"b"'),
    ],
)
def test_a_call_is_held_to_the_grammar(dialect, definition, good, bad):
    grammar = grammar_with(definition, dialect)
    for text, fits in (good, True), (bad, False):
        # In Python's notation too, a string with a pattern has double quotes.
        call = write_calls(dialect, [("edit", {"input": text})]).replace("'", '"')
        assert allows(grammar, call) == fits


@pytest.mark.parametrize("pattern", [r"\d+|x", r"^\d+$"])
def test_a_pattern_covers_the_whole_input(pattern):
    grammar = grammar_with(pattern, syntax="regex")
    for text, fits in ("12", True), ("12 ", False), ("ax", False):
        assert allows(grammar, write_calls("hermes", [("edit", {"input": text})])) == fits


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("start: (", "not Lark"),
        ("start: missing", "not Lark"),
        ('other: "a"', "needs a rule `start`"),
        ("start: start", "needs a rule `start`"),
        ("start: A\n%import .secrets.A", "only from common"),
        ("start: A\n%import common.deeper.A", "only from common"),
        ("start: A\n%declare A", "%declare"),
        ("start: /(?<=a)b/", "cannot be enforced"),
        (f"start: {json.dumps('a' * 20_000)}", "too large"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"',
            "over",
        ),
        ("start: " + "(" * 3000 + '"a"' + ")" * 3000, "too deeply"),
    ],
    ids=range(11),
)
def test_a_grammar_that_cannot_be_held_is_refused(definition, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        grammar_with(definition)
