"""Keeps the control tokens in a user's text from being read as such, across a chat template.

A mark goes after the first character of each, so that nothing matches it, and the tokenizer drops
the marks once it has found the real control tokens. Marks are Unicode noncharacters, which are
reserved for a program's own use. One that a user types is escaped, so it too survives.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

MARK = "\ufdd0"
_ESCAPE = "\ufdd1"
# What unquoting deletes. Both Python and `tokenizers` read this pattern.
QUOTING = f"{MARK}(?!{_ESCAPE})|(?<={MARK}){_ESCAPE}"

_QUOTING = re.compile(QUOTING)


def escape(text: str) -> str:
    return text.replace(MARK, MARK + _ESCAPE)


def unquote(text: str) -> str:
    return _QUOTING.sub("", text) if MARK in text else text


class TokenFinder:
    """Finds tokens in a text, in time that does not grow with their number."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._pattern = re.compile(_trie(sorted(set(tokens) - {""})) or "(?!)")

    def matches(self, text: str) -> Iterator[re.Match[str]]:
        """From the left. The longest token wins."""
        return self._pattern.finditer(text)

    def split(self, text: str) -> list[str]:
        """Text and tokens by turns, text first and last."""
        pieces: list[str] = []
        start = 0
        for match in self.matches(text):
            pieces += text[start : match.start()], match[0]
            start = match.end()
        return [*pieces, text[start:]]

    def cut(self, text: str) -> list[str]:
        """The text, cut after the first character of every token, overlapping ones too."""
        pieces, start = [], 0
        while match := self._pattern.search(text, start):
            pieces.append(text[start : match.start() + 1])
            start = match.start() + 1
        return [*pieces, text[start:]]


def _trie(words: list[str]) -> str:
    """A pattern for the sorted `words` in which those that begin alike share a branch."""
    if len(words) < 2:
        return re.escape("".join(words))
    branches = [
        re.escape(first) + _trie([word[1:] for word in group])
        for first, group in groupby(words, key=lambda word: word[:1])
    ]
    # A word that ends here sorts first, and must be tried last.
    return f"(?:{'|'.join(reversed(branches))})"
