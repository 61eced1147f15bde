"""Which tokens a grammar allows next."""

import numpy as np
from llguidance import LLTokenizer

from cluster.errors import EngineError
from cluster.protocol.grammar import is_best_effort
from worker.llamacpp.sampling.sampler import Mask
from worker.matchers import new_matcher


class GrammarMask:
    """One sequence's place in its grammar.

    The tokenizer's end token must be an extra id just past the vocabulary. It stands for the
    request's stop ids, and leaves the model's own EOS a token like any other.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, stop_ids: frozenset[int]) -> None:
        self._matcher = new_matcher(tokenizer, grammar)
        self._best_effort = is_best_effort(grammar)
        self._end = tokenizer.eos_token
        self._stop_ids = np.fromiter(stop_ids, np.intp)
        self._check()

    @property
    def ended(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The next tokens, for as long as `allowed` would flag only one."""
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens

    def allowed(self) -> Mask | None:
        """A flag for each token, or None if the grammar is satisfied and no token can follow."""
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        if self._matcher.is_error():
            return np.ones(self._end, np.bool_)
        bits = np.unpackbits(packed, bitorder="little").view(np.bool_)
        allowed, may_end = bits[: self._end], bits[self._end]
        allowed[self._stop_ids] = may_end
        if allowed.any():
            return allowed
        if may_end:
            return None
        raise EngineError("The grammar can go on only with a token that stops the sequence.")

    def _check(self) -> None:
        # A failed matcher also says that it has stopped, which must not pass for a finished answer.
        if self._matcher.is_error() and not self._best_effort:
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise EngineError(f"The grammar could not be enforced: {reason}")
