"""The grammar of a whole turn: reasoning, then calls or an answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cluster.errors import RequestError
from router.conversation import Constraint, Tool, ToolChoice
from router.formats.parser import Dialect
from router.grammar.answers import answer_rule
from router.grammar.calls import CallRules
from router.grammar.lark import (
    ANY_TEXT,
    Grammar,
    UnenforceableError,
    all_of,
    containing,
    fault,
    quoted,
    regex,
)
from router.tokenizer import Tokenizer

_NEWLINES = regex(r"\n{0,2}")


def build_grammar(
    constraint: Constraint | None,
    tools: Sequence[Tool],
    choice: ToolChoice,
    *,
    dialect: Dialect,
    may_reason: bool,
    reasoning_open: bool,
    tokenizer: Tokenizer,
    only_if_asked: bool = False,
) -> str | None:
    """Validated Lark text for `Request.grammar`, or None if the model may write anything.

    With `only_if_asked`, it takes a constraint, a required call or a strict tool to get one.
    """
    callable_tools = _callable(tools, choice)
    required = choice.mode == "required"
    if not (constraint or required or any(tool.strict for tool in callable_tools)):
        return None

    grammar = Grammar(_special_markers(dialect, tokenizer))
    calls = CallRules(grammar, dialect, parallel=choice.parallel and choice.name is None)
    for tool in callable_tools:
        with _blaming(f"The tool {tool.name!r}", "tools"):
            calls.add(tool)
    answer = None
    if constraint and not required:
        with _blaming(constraint.param, constraint.param):
            answer = answer_rule(grammar, constraint, tokenizer.guidance())

    param = constraint.param if constraint and not callable_tools else "tools"
    with _blaming(param, param):
        options = [calls.calls()] if callable_tools else []
        if not required:
            header = _answer_header(grammar, dialect, has_tools=bool(callable_tools))
            options.append(f"{header} {answer or calls.text_then_calls()}")
        thinking = _thinking(grammar, dialect, may_reason, reasoning_open)
        lark = grammar.text(f"{thinking} {grammar.rule(*options)}")
        if reason := fault(lark, tokenizer.guidance()):
            raise UnenforceableError(reason)
    return lark


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    if choice.mode == "none":
        return ()
    if choice.name is not None:
        tools = [tool for tool in tools if tool.name == choice.name]
    if choice.mode == "required" and not tools:
        wanted = "a tool" if choice.name is None else f"the tool {choice.name!r}"
        raise RequestError(f"tool_choice requires {wanted}. Declare it in tools.", "tool_choice")
    return tools


def _special_markers(dialect: Dialect, tokenizer: Tokenizer) -> dict[str, int]:
    """The markers that llguidance never matches against text.

    Those are the tokens flagged special, and also every added token that looks like <this>.
    """
    ids = {marker: tokenizer.added[marker] for marker in dialect.markers & tokenizer.added.keys()}
    is_special = tokenizer.guidance().is_special_token
    return {marker: token for marker, token in ids.items() if is_special(token)}


def _answer_header(grammar: Grammar, dialect: Dialect, *, has_tools: bool) -> str:
    headers = dialect.headers
    if not headers.answer:
        return ""
    header = grammar.join(*grammar.framing(headers.answer[0]))
    # With no tools to choose from, the prompt may end in the header already.
    return header if headers.required or has_tools else f"({header})?"


def _thinking(grammar: Grammar, dialect: Dialect, may_reason: bool, reasoning_open: bool) -> str:
    if not (dialect.thinking and (may_reason or reasoning_open)):
        return ""
    onward = dialect.headers.after_thinking
    thoughts = all_of(ANY_TEXT, but=[containing(*(quoted(t.close) for t in dialect.thinking))])
    options = []
    for tags in dialect.thinking:
        opening = [] if reasoning_open else grammar.framing(tags.open)
        pieces = [*opening, thoughts, *grammar.framing(tags.close + onward)]
        if not onward:
            pieces = [*([_NEWLINES] if opening else []), *pieces, _NEWLINES]
        options.append(grammar.join(*pieces))
    return grammar.rule(*options) + ("" if reasoning_open else "?")


@contextmanager
def _blaming(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (UnenforceableError, UnicodeEncodeError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
        line = " ".join(f"{subject} cannot be enforced: {reason}".split())
        raise RequestError(f"{line}. Change or remove that part.", param) from error
