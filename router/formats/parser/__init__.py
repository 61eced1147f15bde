"""Tool calls and reasoning: the dialects that models write them in, and one parser for all."""

from router.formats.parser.dialect import (
    GEMMA,
    JSON,
    PYTHON,
    Dialect,
    Form,
    Headers,
    JsonCall,
    LiteralCall,
    NamedJson,
    NestedTags,
    Notation,
    TaggedCall,
    Thinking,
    call_id,
    reasoning_is_open,
)
from router.formats.parser.parser import Parser
from router.formats.parser.registry import dialect_named, dialect_names, identify
from router.formats.parser.writing import write_calls

__all__ = [
    "GEMMA",
    "JSON",
    "PYTHON",
    "Dialect",
    "Form",
    "Headers",
    "JsonCall",
    "LiteralCall",
    "NamedJson",
    "NestedTags",
    "Notation",
    "Parser",
    "TaggedCall",
    "Thinking",
    "call_id",
    "dialect_named",
    "dialect_names",
    "identify",
    "reasoning_is_open",
    "write_calls",
]
