"""What the router asks of a tokenizer."""

from collections.abc import Mapping
from typing import Protocol

from llguidance import LLTokenizer


class Tokenizer(Protocol):
    """Any thread may call these at any time, and encoding releases the GIL."""

    size: int  # The ids that the model takes, padding rows included.
    fingerprint: str
    added: Mapping[str, int]  # Every added or special token, by its text.
    # Those that a user must not be able to type, and that are never shown as content.
    control_ids: frozenset[int]
    # Whether encoding puts a space before the text, as SentencePiece does.
    adds_space: bool

    def quote(self, text: str) -> str:
        """A user's text, marked so that the control tokens in it stay text.

        Join the pieces of a text first: two harmless halves can make a control token.
        """

    def unquote(self, text: str) -> str:
        """The text without the marks, for display."""

    def encode_rendered(self, prompt: str, cache_salt: str | None = None) -> list[int]:
        """A template's output, with quoted parts in it. Adds no BOS.

        With a salt, the turns that came under the same one before are not encoded again.
        """

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control tokens are parsed, and the tokenizer's BOS is there once."""

    def encode_input(self, text: str) -> list[int]:
        """A text to embed: control tokens stay text, between the tokenizer's own first and last."""

    def bytes_of(self, token: int) -> bytes:
        """A special token gives its text, and a padding row nothing."""

    def guidance(self) -> LLTokenizer:
        """The same vocabulary, for checking grammars."""
