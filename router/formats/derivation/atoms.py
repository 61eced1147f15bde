"""Comparing pieces of framing by their markers and words, whatever the whitespace between them."""

import re

from router.formats.parser.dialect import MARKER, PLACEHOLDER

_ATOM = re.compile(rf'{MARKER.pattern}|{PLACEHOLDER.pattern}|</?[^\s<>="]+|\w+|\S')


def _atoms(text: str) -> list[re.Match[str]]:
    return list(_ATOM.finditer(text))


def _shared(first: list[re.Match[str]], second: list[re.Match[str]]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a[0] != b[0])
    return next(differences, min(len(first), len(second)))


def same(first: str, second: str) -> bool:
    return "".join(first.split()) == "".join(second.split())


def common_start(first: str, *others: str) -> str:
    """As `first` spells it, and with no whitespace at its end."""
    atoms = _atoms(first)
    count = min(_shared(atoms, _atoms(other)) for other in others)
    return first[: atoms[count - 1].end()] if count else ""


def common_end(first: str, second: str) -> str:
    """As `first` spells it, and with no whitespace at its start."""
    atoms = _atoms(first)
    count = _shared(atoms[::-1], _atoms(second)[::-1])
    return first[atoms[-count].start() :] if count else ""


def starts_with(text: str, start: str) -> bool:
    return same(common_start(text, start), start)


def ends_with(text: str, end: str) -> bool:
    return same(common_end(text, end), end)


def without_start(text: str, start: str) -> str:
    return text[len(common_start(text, start)) :] if starts_with(text, start) else text


def without_end(text: str, end: str) -> str:
    return text.removesuffix(common_end(text, end)) if ends_with(text, end) else text


def from_each_marker(text: str) -> list[str]:
    """The ends of the text that begin with a marker, the shortest first."""
    return [text[marker.start() :] for marker in MARKER.finditer(text)][::-1]


def first_marker(text: str) -> str:
    return found[0] if (found := MARKER.search(text)) else ""


def final_marker(text: str) -> str:
    """The marker with which the text ends, if any."""
    return next((end for end in from_each_marker(text) if MARKER.fullmatch(end)), "")


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip()) if text.strip() else text


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
