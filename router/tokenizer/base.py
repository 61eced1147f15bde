"""The half of a tokenizer that is the same whichever library splits the words."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from llguidance import LLTokenizer

from cluster.errors import RequestError
from cluster.vocabulary import fingerprint
from router.tokenizer import quoting
from router.tokenizer.cache import IdCache

MIN_STRETCH = 256  # Characters. Shorter turns are remembered together.


class BaseTokenizer(ABC):
    """Implements `Tokenizer`, given `_encode` and `_build_guidance`."""

    def __init__(
        self,
        *,
        size: int,
        spellings: Mapping[int, str],
        pieces: Mapping[int, bytes],
        added: Mapping[str, int],
        control_ids: frozenset[int],
        verbatim: quoting.TokenFinder,
        leading_ids: Sequence[int],
        trailing_ids: Sequence[int],
    ) -> None:
        """`verbatim` finds the added tokens that `_encode` takes out before it reads any text."""
        self.size = size
        self.fingerprint = fingerprint(spellings)
        self.added = added
        self.control_ids = control_ids
        self._pieces = pieces
        self._leading_ids = list(leading_ids)
        self._trailing_ids = list(trailing_ids)
        self._controls = quoting.TokenFinder(t for t, i in added.items() if i in control_ids)
        self._verbatim = verbatim
        self._cache = IdCache()
        self.adds_space = b"".join(map(self.bytes_of, self.encode_rendered("a"))).startswith(b" ")

    def quote(self, text: str) -> str:
        return quoting.MARK.join(self._controls.cut(quoting.escape(text)))

    def unquote(self, text: str) -> str:
        return quoting.unquote(text)

    def encode_rendered(self, prompt: str, cache_salt: str | None = None) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text holds U+{ord(prompt[error.start]):04X}, half of a surrogate pair: "
                "send whole characters"
            ) from None
        if cache_salt is None:
            return self._encode([prompt])[0]
        ids: list[int] = []
        for stretch in self._cache.encoded(list(self._stretches(prompt)), cache_salt, self._encode):
            ids[-1:] = stretch  # It starts with the token that ended the one before.
        return ids

    def encode(self, text: str) -> list[int]:
        ids = self.encode_rendered(quoting.escape(text))
        leading = self._leading_ids
        return ids if ids[: len(leading)] == leading else leading + ids

    def encode_input(self, text: str) -> list[int]:
        return self._leading_ids + self.encode_rendered(self.quote(text)) + self._trailing_ids

    def bytes_of(self, token: int) -> bytes:
        return self._pieces.get(token, b"")

    def guidance(self) -> LLTokenizer:
        return self._guidance

    def _stretches(self, prompt: str) -> Iterator[str]:
        """The prompt, cut at control tokens, across which nothing merges.

        The token stays on both sides of a cut, as it may strip the spaces beside it, and text
        that starts a prompt may get a space that other text does not.
        """
        start = 0
        for match in self._verbatim.matches(prompt):
            if match.start() - start >= MIN_STRETCH and self.added[match[0]] in self.control_ids:
                yield prompt[start : match.end()]
                start = match.start()
        yield prompt[start:]

    @cached_property
    def _guidance(self) -> LLTokenizer:
        return self._build_guidance()

    @abstractmethod
    def _encode(self, prompts: list[str]) -> list[list[int]]:
        """Read the added tokens that are whole, then the text between them without its marks."""

    @abstractmethod
    def _build_guidance(self) -> LLTokenizer: ...
