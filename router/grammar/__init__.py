"""Grammars, in llguidance's Lark syntax, for structured answers and forced tool calls."""

from router.grammar.turn import build_grammar

__all__ = ["build_grammar"]
