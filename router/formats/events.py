"""What the parser finds in a model's output."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call begins. `arguments` is all of its JSON text, unless arguments are streamed."""

    index: int
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More JSON text for a call that has begun."""

    index: int
    text: str


Parsed = Content | Reasoning | Call | Arguments
