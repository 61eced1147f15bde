"""Holds a free-text tool's input to its pattern or its Lark grammar.

Models write the input as a string argument, inside JSON's escapes or their dialect's tags. Only a
schema's `pattern` reaches there in every dialect, so a grammar becomes one.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from lark import Tree
from lark.exceptions import LarkError
from lark.grammar import NonTerminal, Terminal
from lark.lexer import PatternStr
from lark.load_grammar import PrepareLiterals, load_grammar

from router.grammar.lark import MAX_PATTERN, UnenforceableError
from router.types.conversation import TEXT_INPUT, Tool

# A pattern cannot count brackets, so a rule nests as deep as the first of these that fits.
NESTINGS = range(16, 3, -1)
_MAX_STEPS = 50_000

_SIGN = re.compile(r"[^\w\x80-\U0010ffff]")
# llguidance takes no anchor inside a group, and the whole input must match anyway.
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
# Any other import would have lark read a file.
_OTHER_IMPORT = re.compile(r"%import(?![ \t]+common[ \t]*(\(|\.\w+(?![ \t]*[\w.])))")
# Lark's own definition looks behind, which llguidance cannot.
_ESCAPED_STRING = r'%override ESCAPED_STRING: /"(?:[^"\\\x00-\x1f]|\\.)*"/'


def with_text_format(tool: Tool) -> Tool:
    if (wanted := tool.text_format) is None:
        return tool
    if len(wanted.value) > MAX_PATTERN:
        raise UnenforceableError(f"its format is too large (over {MAX_PATTERN} characters)")
    pattern = (
        pattern_of(wanted.value) if wanted.kind == "grammar" else _ANCHORS.sub("", wanted.value)
    )
    text = {"type": "string", "pattern": f"^(?:{pattern})$"}
    return replace(tool, parameters={**(tool.parameters or {}), "properties": {TEXT_INPUT: text}})


def pattern_of(lark: str) -> str:
    if _OTHER_IMPORT.search(lark):
        raise UnenforceableError("its grammar may import only from common")
    if re.search(r"%import.*\bESCAPED_STRING\b(?! *->)", lark):
        lark += f"\n{_ESCAPED_STRING}"
    try:
        grammar, _ = load_grammar(lark, "the grammar", [], False)  # type: ignore[no-untyped-call]
        for nesting in NESTINGS:
            with suppress(_TooLargeError):
                return _Expansion(grammar, nesting).whole()
    except LarkError as error:
        raise UnenforceableError(f"its grammar is not Lark ({str(error)[:200]})") from None
    raise UnenforceableError(f"as a pattern, its grammar has over {MAX_PATTERN} characters")


class _TooLargeError(Exception):
    pass


class _Expansion:
    """Each part's pattern, or None where it would nest too deeply."""

    def __init__(self, grammar: Any, nesting: int) -> None:
        self._rules = {name: tree for name, _, tree, _ in grammar.rule_defs}
        self._terminals = {name: tree for name, (tree, _) in grammar.term_defs}
        self._nesting = nesting
        self._open: list[str] = []
        self._steps = 0
        self._ignored = ""
        if ignored := _either([self._part(self._terminals[name]) for name in grammar.ignore]):
            self._ignored = f"{ignored}*"

    def whole(self) -> str:
        if "start" not in self._rules or (pattern := self._rule("start")) is None:
            raise UnenforceableError("its grammar needs a rule `start` that some text fits")
        return self._ignored + pattern

    def _rule(self, name: str) -> str | None:
        """A rule that begins or ends with itself is a list, which may have any length."""
        if self._open.count(name) == self._nesting:
            return None
        self._open.append(name)
        itself = [Tree("value", [NonTerminal(name)])]
        heads, bases, tails = [], [], []
        for way in self._rules[name].children:
            parts = (way.children[0] if way.data == "alias" else way).children
            if parts[:1] == itself:
                tails.append(self._sequence(parts[1:]))
            elif parts[-1:] == itself:
                heads.append(self._sequence(parts[:-1]))
            else:
                bases.append(self._sequence(parts))
        self._open.pop()
        before, base, after = _either(heads), _either(bases), _either(tails)
        return base and f"{before + '*' if before else ''}{base}{after + '*' if after else ''}"

    def _sequence(self, parts: list[Any]) -> str | None:
        patterns = [self._part(part) for part in parts]
        return None if None in patterns else "".join(map(str, patterns))

    def _part(self, node: Any) -> str | None:
        self._steps += 1
        pattern = self._expanded(node)
        if self._steps > _MAX_STEPS or len(pattern or "") > MAX_PATTERN - 64:
            raise _TooLargeError
        return pattern

    def _expanded(self, node: Any) -> str | None:
        match node:
            case NonTerminal():
                return self._rule(node.name)
            case Terminal() if self._terminals.get(node.name):
                return self._terminal(self._terminals[node.name])
            case Tree(data="literal" | "range"):
                return _literal(node) + self._ignored
            case Tree(data="expansions"):
                return _either([self._part(way) for way in node.children])
            case Tree(data="expansion" | "value"):
                return self._sequence(node.children)
            case Tree(data="maybe"):
                return _repeated(self._part(node.children[0]), "?")
            case Tree(data="expr"):
                part, operator, *counts = cast(list[Any], node.children)
                times = f"{{{','.join(counts)}}}" if counts else operator
                return _repeated(self._part(part), times)
        raise UnenforceableError("its grammar has a template or %declare")

    def _terminal(self, tree: Any) -> str:
        """What is ignored may follow a terminal, but not interrupt it."""
        ignored, self._ignored = self._ignored, ""
        pattern, self._ignored = self._part(tree), ignored
        return f"{pattern}{ignored}"


def _literal(node: Any) -> str:
    (pattern,) = getattr(PrepareLiterals(), node.data)(*node.children).children
    if isinstance(pattern, PatternStr):
        text = _SIGN.sub(lambda sign: f"\\x{ord(sign[0]):02x}", pattern.value)
        return f"(?i:{text})" if pattern.flags else text
    return f"(?{''.join(sorted(pattern.flags))}:{pattern.value})"


def _either(patterns: list[str | None]) -> str | None:
    possible = [pattern for pattern in patterns if pattern is not None]
    return f"(?:{'|'.join(possible)})" if possible else None


def _repeated(pattern: str | None, times: str) -> str | None:
    if pattern is None:
        return "" if re.match(r"[?*]|\{0+\b", times) else None
    return f"(?:{pattern}){times}"
