"""The grammar of a whole turn: reasoning, then calls or an answer."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from cluster.errors import ModelError, RequestError
from cluster.protocol.grammar import BEST_EFFORT
from router.formats.parser import Dialect
from router.grammar.answers import answer_rule
from router.grammar.cache import cached
from router.grammar.calls import CallRules, closed
from router.grammar.free_turn import FreeTurn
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
from router.grammar.schemas import is_valid
from router.grammar.text_format import with_text_format
from router.tokenizer import Tokenizer
from router.types.conversation import Constraint, Tool, ToolChoice

# Each tool is a choice where a call opens, and llguidance fails at 2,000 of those.
MAX_FREE_TOOLS = 500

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
    cache_salt: str | None = "",
) -> str | None:
    """Validated Lark text for `Request.grammar`, or None if the model may write anything.

    With `only_if_asked`, it takes a constraint, a required call or a strict tool to get one.
    Only requests with the same `cache_salt` share a cached grammar, and with None none do.
    """
    callable_tools = _callable(tools, choice)
    asked = constraint or choice.mode == "required" or any(tool.strict for tool in callable_tools)
    if not asked and (only_if_asked or not callable_tools):
        return None

    def build() -> str | None:
        if not asked:
            return _free_turn(callable_tools, dialect, reasoning_open, tokenizer)
        turn = _Turn(constraint, choice, dialect, may_reason, reasoning_open, tokenizer)
        # Schemas that are not strict give way, if together they are more than llguidance takes.
        if not all(tool.strict for tool in callable_tools):
            with suppress(RequestError):
                return turn.grammar(callable_tools)
            return turn.grammar(callable_tools, loose_schemas=False)
        return turn.grammar(callable_tools)

    inputs = (constraint, callable_tools, choice, dialect, may_reason, reasoning_open)
    lark = build() if cache_salt is None else cached(tokenizer, (inputs, cache_salt), build)
    if lark is None or cache_salt == "":
        return lark
    # Replicas keep compiled grammars by their text.
    salt = secrets.token_bytes() if cache_salt is None else cache_salt.encode(errors="replace")
    return lark.replace("\n", f"\n// {hashlib.sha256(salt).hexdigest()}\n", 1)


def _free_turn(
    tools: Sequence[Tool], dialect: Dialect, reasoning_open: bool, tokenizer: Tokenizer
) -> str | None:
    """Nobody asked for this grammar, so it gives way rather than refuse a request."""
    if len(tools) > MAX_FREE_TOOLS:
        return None
    for with_schemas in (True, False):
        with suppress(UnenforceableError, UnicodeEncodeError, RecursionError, ModelError):
            guidance = tokenizer.guidance()
            grammar = Grammar(_special_markers(dialect, tokenizer), exact=False)
            calls = CallRules(grammar, dialect, parallel=True)
            for tool in tools:
                calls.add_loosely(tool.name, _loose_schema(tool) if with_schemas else {})
            special = set(filter(guidance.is_special_token, tokenizer.added.values()))
            turn = FreeTurn(grammar, dialect, calls, special - set(guidance.eos_tokens))
            lark = grammar.text(turn.rule(reasoning_open=reasoning_open))
            if not fault(lark, guidance):
                return lark + BEST_EFFORT
    return None


def _loose_schema(tool: Tool) -> Any:
    return {"additionalProperties": False} if tool.parameters is None else tool.parameters


@dataclass(frozen=True, slots=True)
class _Turn:
    """A turn with a constraint, a required call or a strict tool."""

    constraint: Constraint | None
    choice: ToolChoice
    dialect: Dialect
    may_reason: bool
    reasoning_open: bool
    tokenizer: Tokenizer

    def grammar(self, tools: Sequence[Tool], *, loose_schemas: bool = True) -> str:
        constraint, choice, dialect = self.constraint, self.choice, self.dialect
        required = choice.mode == "required"
        grammar = Grammar(_special_markers(dialect, self.tokenizer))
        calls = CallRules(grammar, dialect, parallel=choice.parallel and choice.name is None)
        for tool in tools:
            with _blaming(f"The tool {tool.name!r}", "tools"):
                if tool.strict:
                    calls.add(with_text_format(tool))
                elif not loose_schemas and (not required or is_valid(tool.parameters or {})):
                    calls.add_loosely(tool.name, {})
                elif not (required and _added_whole(calls, tool)):
                    calls.add_loosely(tool.name, closed(_loose_schema(tool)))
        answer = None
        if constraint and not required:
            with _blaming(constraint.param, constraint.param):
                answer = answer_rule(grammar, constraint, self.tokenizer.guidance())

        param = constraint.param if constraint and not tools else "tools"
        with _blaming(param, param):
            # A template may put a line break of its own before calls, after that of the reasoning.
            layout = "" if dialect.headers.answer else '"\\n"?'
            options = [f"{layout} {calls.calls()}"] if tools else []
            if not required:
                header = _answer_header(grammar, dialect, has_tools=bool(tools))
                options.append(f"{header} {answer or calls.text_then_calls()}")
            thinking = _thinking(grammar, dialect, self.may_reason, self.reasoning_open)
            lark = grammar.text(f"{thinking} {grammar.rule(*options)}")
            if reason := fault(lark, self.tokenizer.guidance()):
                raise UnenforceableError(reason)
        return lark


def _added_whole(calls: CallRules, tool: Tool) -> bool:
    try:
        calls.add(tool)
    except UnenforceableError:
        if not is_valid(tool.parameters or {}):
            raise
        return False
    return True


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
