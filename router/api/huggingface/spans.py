"""Finds each token of a text in that text."""

from router.api.huggingface.shapes import SimpleToken
from router.tokenizer import Tokenizer

_LOOK_AHEAD = 16  # Bytes.


def tokenized(tokenizer: Tokenizer, text: str) -> list[SimpleToken]:
    """Offsets count bytes, as TGI's do. A token that the tokenizer adds covers none."""
    data, at, tokens = text.encode(), 0, []
    for token in tokenizer.encode(text):
        start, at = _span(tokenizer, token, data, at)
        covered = data[start:at].decode(errors="replace")
        tokens.append(SimpleToken(id=token, text=covered, start=start, stop=at))
    return tokens


def _span(tokenizer: Tokenizer, token: int, data: bytes, at: int) -> tuple[int, int]:
    piece = tokenizer.bytes_of(token)
    if tokenizer.adds_space and not data.startswith(piece, at):
        piece = piece.removeprefix(b" ")
    if token in tokenizer.control_ids and not at and not data.startswith(piece):
        return 0, 0
    # A normalizer may have rewritten the last few bytes, which no token then spells.
    start = data.find(piece, at, at + len(piece) + _LOOK_AHEAD)
    return (at, at) if start < 0 else (start, start + len(piece))
