"""The grammar of a constrained answer."""

from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from router.formats.parser import JSON
from router.grammar.lark import (
    MAX_PATTERN,
    MAX_SOURCE,
    Grammar,
    UnenforceableError,
    fault,
    json_source,
    literal,
    one_of,
    regex,
)
from router.grammar.loose import LooseValues
from router.grammar.schemas import check_schema, is_valid, standalone
from router.types.conversation import Constraint

MAX_GRAMMAR_SOURCE = 1 << 16
# llguidance follows rules by recursion, and a long chain overflows the process's stack. Each
# level needs a colon or a bracket, so their number bounds the depth without parsing the text.
MAX_RULES_AND_GROUPS = 1500


def answer_rule(grammar: Grammar, constraint: Constraint, tokenizer: LLTokenizer) -> str:
    value = constraint.value
    match constraint.kind:
        case "json_schema":
            try:
                check_schema(value)
            except UnenforceableError:
                if constraint.strict or not is_valid(value):
                    raise
                return LooseValues(grammar, JSON, value, indented=False).value(value)
            return grammar.rule(json_source(standalone(value, value)))
        case "choice":
            if not (isinstance(value, list | tuple) and value):
                raise UnenforceableError("it must be a list of one or more strings")
            choices = [_text(choice) for choice in value]
            _text("".join(choices))
            body = grammar.join(one_of(map(literal, choices)))
        case "regex":
            pattern = _text(value, MAX_PATTERN)
            # regex_to_lark would drop it without a word.
            if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
                raise UnenforceableError("the pattern ends in a lone backslash")
            _check(f"start: /{regex_to_lark(pattern or '()', 'dw')}/", tokenizer)
            body = grammar.join(regex(pattern))
        case "grammar":
            lark = _as_lark(_text(value, MAX_GRAMMAR_SOURCE))
            if sum(map(lark.count, ":([{")) > MAX_RULES_AND_GROUPS:
                raise UnenforceableError(
                    f"it is too large (over {MAX_RULES_AND_GROUPS} colons and opening brackets)"
                )
            # What stands on its own has no stray brace with which to leave the block.
            _check(lark, tokenizer)
            body = f"%lark {{\n{lark}\n}}"
    return grammar.rule(body)


def _text(value: Any, limit: int = MAX_SOURCE) -> str:
    if not isinstance(value, str):
        raise UnenforceableError(f"it holds a {type(value).__name__} where a string belongs")
    if len(value) > limit:
        raise UnenforceableError(f"it is too large (over {limit} characters)")
    return value


def _as_lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter raises several kinds, plain Exception among them.
        reason = " ".join(str(error).split())[:200]
        raise UnenforceableError(
            f"it is neither Lark with a rule `start` nor GBNF with a rule `root` ({reason})"
        ) from error


def _check(lark: str, tokenizer: LLTokenizer) -> None:
    if reason := fault(lark, tokenizer):
        raise UnenforceableError(reason)
