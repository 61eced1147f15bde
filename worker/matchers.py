"""Compiled grammars, kept because an agent's every request has the same one."""

from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

MAX_KEPT = 32
MAX_KEPT_CHARACTERS = 1 << 19  # Of one grammar. That of 100 tools has about 200,000.


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the grammar's start. It may be in its error state."""
    if len(grammar) > MAX_KEPT_CHARACTERS:
        return _compiled(tokenizer, grammar)
    return _kept(tokenizer, grammar).deep_copy()


def _compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)


_kept = lru_cache(maxsize=MAX_KEPT)(_compiled)
