"""The tokens of an answer with their logprobs or inspections, in step with its text."""

from collections import deque
from dataclasses import replace

from cluster.protocol.engine import Logprobs
from cluster.protocol.inspection import TokenInspection
from router.tokenizer import Tokenizer
from router.types.response import Token


class LogprobsProcessor:
    """A token waits here until its text is out, or it would give a stop string away.

    With `every_token`, hidden tokens and those of a stop string come out too, without that text.
    """

    def __init__(self, tokenizer: Tokenizer, *, every_token: bool) -> None:
        self._spell = tokenizer.bytes_of
        self._every_token = every_token
        self._waiting: deque[Token] = deque()
        self._offset = 0
        self.total = 0.0  # The logprob of all that was generated.

    def add(self, token: int, logprobs: Logprobs, text: str | None) -> None:
        """`text` is None for a hidden token."""
        self.total += logprobs.chosen
        if text is not None or self._every_token:
            self._waiting.append(self.next_token(token, logprobs, text or ""))

    def add_inspected_token(
        self, token: int, inspected_token: TokenInspection, text: str | None
    ) -> None:
        self._waiting.append(
            replace(self.next_token(token, None, text or ""), inspected_token=inspected_token)
        )

    def release(self, characters: int) -> list[Token]:
        """The tokens whose text is within the answer's first `characters`."""
        waiting, tokens = self._waiting, []
        while waiting and waiting[0].offset + max(len(waiting[0].text), 1) <= characters:
            tokens.append(waiting.popleft())
        return tokens

    def finish(self, characters: int, *, cut: bool) -> list[Token]:
        """The rest, of an answer that has `characters` in all, and that a stop string may cut."""
        return [
            replace(token, text=token.text[: max(characters - token.offset, 0)])
            for token in self._waiting
            if self._every_token or not cut or token.offset < characters
        ]

    def next_token(self, token: int, logprobs: Logprobs | None, text: str) -> Token:
        """The token whose text comes next. An echoed prompt's need not wait."""
        offset = self._offset
        self._offset += len(text)
        return self.token(token, logprobs, offset, text)

    def token(
        self, token: int, logprobs: Logprobs | None, offset: int = 0, text: str = ""
    ) -> Token:
        spell = self._spell
        if logprobs is None:
            return Token(token, spell(token), None, (), offset, text)
        alternatives = tuple(Token(other, spell(other), logprob) for other, logprob in logprobs.top)
        return Token(
            token, spell(token), logprobs.chosen, alternatives, offset, text, logprobs.confidence
        )
