"""Which tokens a sequence may take next, in place of vLLM's own use of llguidance.

vLLM's matcher ends a grammar with the tokenizer's one EOS whatever the stop ids are, reports a
failed matcher as a finished answer, and always starts at the root. This one follows the contract.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from cluster.protocol.grammar import is_best_effort
from worker.matchers import new_matcher

# A grammar is the only thing that vLLM hands from a request to its matcher, so the rules travel as
# a comment on a trivial one. That also spares the event loop a second validation of the real one.
_ENVELOPE = 'start: "."\n// '


@dataclass(frozen=True, slots=True)
class Rules:
    grammar: str | None
    generated: list[int]  # The grammar continues after these.
    # Whether to force them first, as output: for the penalties, or as targets. If not, they are
    # prompt.
    replay: bool
    # The ids at which vLLM stops. They are allowed where the grammar may end, or, without
    # `may_stop_early`, only once nothing else is.
    end_ids: list[int]
    may_stop_early: bool

    def pack(self) -> str:
        return _ENVELOPE + json.dumps(asdict(self))

    @classmethod
    def unpack(cls, text: str) -> Self:
        return cls(**json.loads(text.removeprefix(_ENVELOPE)))


class Masks:
    """One sequence's state. The public methods are vLLM's `StructuredOutputGrammar`."""

    def __init__(self, rules: Rules, tokenizer: LLTokenizer) -> None:
        self._rules = rules
        self._forced = rules.generated if rules.replay else []
        self._eos = tokenizer.eos_token
        self._taken = 0
        self._ended = False
        self._matcher: LLMatcher | None = None
        if rules.grammar is not None:
            self._matcher = new_matcher(tokenizer, rules.grammar)
            self._matcher.consume_tokens(rules.generated)
            if not self._gives_way() and self._matcher.is_error():
                raise ValueError(self._matcher.get_error())

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        row = np.asarray(bitmask[index]).view(np.uint8)
        if self._taken < len(self._forced):
            row[:] = 0
            _allow(row, [self._forced[self._taken]], True)
        elif self._matcher is None:
            row[:] = 0xFF
        else:
            self._fill_from(self._matcher, row)
            if self._gives_way():
                row[:] = 0xFF

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """False makes vLLM fail the request."""
        return all(self._take(token) for token in tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """The part of a speculative draft that could be accepted."""
        count = 0
        while count < len(tokens) and self._take(tokens[count]):
            count += 1
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            if self._ended:
                self._ended = False
            elif self._matcher is not None and self._taken > len(self._forced):
                self._matcher.rollback(1)
            self._taken -= 1

    def is_terminated(self) -> bool:
        return self._ended

    def reset(self) -> None:
        self.rollback(self._taken)

    def _gives_way(self) -> bool:
        """Drop a failed matcher, if the sequence may go on without."""
        if self._matcher and self._matcher.is_error() and is_best_effort(self._rules.grammar):
            self._matcher = None
        return self._matcher is None

    def _fill_from(self, matcher: LLMatcher, row: NDArray[np.uint8]) -> None:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(row)]
        row[: len(mask)] = mask
        row[len(mask) :] = 0
        may_end = matcher.is_accepting()
        if may_end or matcher.is_error():
            _allow(row, [self._eos], False)  # llguidance's own way to say either.
        _allow(row, self._rules.end_ids, may_end and self._rules.may_stop_early)
        if not row.any():
            # The grammar is complete or stuck, and `_take` will tell which.
            _allow(row, self._rules.end_ids, True)

    def _take(self, token: int) -> bool:
        """Advance by one token if it is allowed."""
        matcher = self._matcher
        if self._ended or token < 0:  # vLLM pads drafts with -1.
            return False
        if self._taken < len(self._forced):
            allowed = token == self._forced[self._taken]
        elif token in self._rules.end_ids:
            allowed = self._ended = matcher is None or matcher.is_accepting()
        elif token == self._eos and matcher is not None and matcher.is_accepting():
            allowed = False  # llguidance would take it as the end, but it is no stop id.
        else:
            # Validated first, because a matcher never recovers from a token that it refused.
            allowed = matcher is None or (
                matcher.validate_tokens([token]) == 1 and matcher.consume_token(token)
            )
            allowed = allowed or self._gives_way()
        self._taken += allowed
        return allowed


def _allow(row: NDArray[np.uint8], tokens: list[int], allowed: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        row[byte] = int(row[byte]) & ~(1 << bit) | allowed << bit
