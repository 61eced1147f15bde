"""Writing Lark text, and having llguidance check it. Users' strings enter only through here.

llguidance cuts text into lexemes greedily and never backs up. So open-ended text has to be one
lexeme with the text that ends it, which is what `Grammar.join` is for.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from router.formats.parser.cursor import words
from router.formats.parser.dialect import ID, NUMBER, PLACEHOLDER, TYPE

MAX_SOURCE = 1 << 20
MAX_PATTERN = 1 << 14
MAX_GRAMMAR = 4 * MAX_SOURCE

# llguidance would tokenize text that the grammar forces and allow only those tokens. If a user's
# text spells a special token, that token is then both forced and refused, and the request fails.
_OPTIONS = '%llguidance {"no_forcing": true}'

# Whitespace between JSON's tokens is one optional space, so that it cannot use up max_tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

GAP = r"[ \t\r\n]*"
_LAYOUT = r"[ \t\r\n]{0,8}"  # Bounded, so that it cannot use up max_tokens.
_PLACEHOLDERS = {
    ID: "[A-Za-z0-9_.:-]{1,64}",
    NUMBER: "[0-9]{1,6}",
    TYPE: "(number|integer|boolean|null|array|object)",
}


class UnenforceableError(Exception):
    """Why something cannot become a grammar. The caller knows which field it came from."""


@dataclass(frozen=True, slots=True)
class Lexeme:
    """A regular expression in Lark's syntax, which can be fused with its neighbours."""

    source: str


# A plain string is a piece of a rule: a rule's name, a token, or an expression made of those.
Piece = Lexeme | str


def literal(text: str) -> Lexeme:
    return Lexeme(json.dumps(text))


def regex(pattern: str) -> Lexeme:
    # The group keeps an empty pattern from reading as a comment.
    return Lexeme(f"/(?:{regex_to_lark(pattern, 'dw')})/")


def quoted(text: str) -> str:
    """A pattern for exactly this text."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def phrase_pattern(framing: str) -> str:
    """A pattern for the framing as the parser takes it."""
    return GAP.join(_PLACEHOLDERS.get(word) or quoted(word) for word in words(framing))


def sequence(pieces: Iterable[Piece]) -> Lexeme:
    return Lexeme(f"({' '.join(p.source for p in pieces if isinstance(p, Lexeme))})")


def optional(pieces: Iterable[Piece]) -> Lexeme:
    return Lexeme(f"({sequence(pieces).source}?)")


def one_of(lexemes: Iterable[Lexeme]) -> Lexeme:
    return Lexeme(f"({' | '.join(lexeme.source for lexeme in lexemes)})")


def all_of(*lexemes: Lexeme, but: Iterable[Lexeme] = ()) -> Lexeme:
    terms = [lexeme.source for lexeme in lexemes] + [f"~{lexeme.source}" for lexeme in but]
    return Lexeme(f"({' & '.join(terms)})")


def containing(*patterns: str) -> Lexeme:
    return regex(f"(?s:.*)(?:{'|'.join(patterns)})(?s:.*)")


ANY_TEXT = regex("(?s:.*)")
# Unlike that of any text, llguidance sees at once that the negation of this matches nothing.
ANY_BYTES = Lexeme(r"(~/[^\s\S]/)")
_ESCAPE = r"\\([^xuUN]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})"
PYTHON_STRING = one_of(regex(rf"{q}([^{q}\\\n]|{_ESCAPE})*{q}") for q in "\"'")
PYTHON_LONG_STRING = one_of(
    regex(rf"{q}{{3}}({q}{{0,2}}([^{q}\\]|{_ESCAPE}))*{q}{{3}}") for q in "\"'"
)


def json_source(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"


def _exactly(text: str) -> list[Lexeme]:
    parts = filter(None, PLACEHOLDER.split(text))
    return [regex(_PLACEHOLDERS[p]) if p in _PLACEHOLDERS else literal(p) for p in parts]


def _with_any_layout(text: str) -> list[Lexeme]:
    parts = re.split(r"(\s+)", text)
    return [p for part in parts for p in ([regex(_LAYOUT)] if part.isspace() else _exactly(part))]


class Grammar:
    """A growing set of definitions. `tokens` are the markers that text cannot spell.

    Unless it is `exact`, the whitespace in framing is the model's to choose.
    """

    def __init__(self, tokens: Mapping[str, int], *, exact: bool = True) -> None:
        self.exact = exact
        self.shared: dict[str, str] = {}  # Rules that several tools may use, by what they match.
        self._tokens = tokens
        self._text_of = {f"<[{token}]>": text for text, token in tokens.items()}
        longest_first = sorted(tokens, key=len, reverse=True)
        self._token_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0
        self._size = 0

    def framing(self, text: str) -> list[Piece]:
        """A dialect's own text. Nothing from a user may come this way, and become a token."""
        return self._spell(text, _exactly)

    def spaced(self, text: str) -> list[Piece]:
        """Framing in which whitespace is only layout."""
        return self._spell(text, _exactly if self.exact else _with_any_layout)

    def _spell(self, text: str, spell: Callable[[str], list[Lexeme]]) -> list[Piece]:
        pieces: list[Piece] = []
        for part in self._token_text.split(text):
            pieces += [f"<[{self._tokens[part]}]>"] if part in self._tokens else spell(part)
        return pieces

    def spellings(self, text: str, spell: Callable[[str], list[Piece]]) -> list[list[Piece]]:
        """The parser cannot tell a marker's token from its letters, so both are the marker."""
        pieces = spell(text)
        letters = [literal(self._text_of[p]) if isinstance(p, str) else p for p in pieces]
        return [pieces] if letters == pieces else [pieces, [*letters]]

    def until(self, *pieces: Piece) -> str:
        """Open-ended text, to the first place where the rest matches. Cheaper than a negation."""
        if not all(isinstance(piece, Lexeme) for piece in pieces):
            return self.join(*pieces)
        return self._named("r", self.join(*pieces), "[lazy]")

    def first_token(self, framing: str) -> int | None:
        match = self._token_text.search(framing)
        return self._tokens[match[0]] if match else None

    def lexeme(self, lexeme: Lexeme) -> Lexeme:
        """The same under a name, so that its source is written once."""
        return Lexeme(self.join(lexeme))

    def join(self, *pieces: Piece) -> str:
        """A sequence in which neighbouring lexemes are one."""
        parts = []
        for _, group in groupby(filter(None, pieces), type):
            run = list(group)
            source = " ".join(p.source if isinstance(p, Lexeme) else p for p in run)
            parts.append(self._named("T", source) if isinstance(run[0], Lexeme) else source)
        return " ".join(parts)

    def rule(self, *alternatives: str) -> str:
        return self._named("r", " | ".join(body or '""' for body in alternatives))

    def reserve(self, prefix: str = "r") -> str:
        """A name to define later, for a rule that refers to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def text(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._lines, ""])

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        # Repeats count too: they add no text, but building them took time.
        self._size += len(body)
        if self._size > MAX_GRAMMAR:
            raise UnenforceableError(f"its grammar is too large (over {MAX_GRAMMAR} characters)")
        if (key := prefix + options + body) not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def fault(lark: str, tokenizer: LLTokenizer | None = None) -> str:
    """What llguidance has against a grammar, or "". With a tokenizer, it also tries to start."""
    grammar = LLMatcher.grammar_from_lark(lark)
    if tokenizer is None:
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        return _one_line(messages[0]) if failed else ""
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():
        return _one_line(matcher.get_error())
    matcher.compute_bitmask()
    if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
        return f"no output can match it ({_one_line(matcher.get_error())})"
    return ""


def _one_line(message: str) -> str:
    """Leave out the quoted source, and the place in a text that the user has not seen."""
    message = re.split(r"\n +\d+ \| |\n<state>", message, maxsplit=1)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    line = " ".join(message.split()).partition(" Enable 'coerce_one_of'")[0].rstrip(".")
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"
