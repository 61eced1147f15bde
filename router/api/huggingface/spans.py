"""Finds each token of a text in that text."""

from contextlib import suppress

from cluster.errors import RequestError
from router.api.huggingface.shapes import SimpleToken
from router.tokenizer import Tokenizer, TooManyTokensError

MAX_LISTED_TOKENS = 2**18  # The reply takes some 50 bytes for each.
_LOOK_AHEAD = 16  # Bytes.


def tokenized(tokenizer: Tokenizer, text: str) -> list[SimpleToken]:
    """Offsets count bytes, as TGI's do. A token that the tokenizer adds covers none."""
    ids = _listable(tokenizer, text)
    data, at, tokens = text.encode(), 0, []
    for token in ids:
        start, at = _span(tokenizer, token, data, at)
        covered = data[start:at].decode(errors="replace")
        tokens.append(SimpleToken(id=token, text=covered, start=start, stop=at))
    return tokens


def _listable(tokenizer: Tokenizer, text: str) -> list[int]:
    with suppress(TooManyTokensError):
        if len(ids := tokenizer.encode(text, MAX_LISTED_TOKENS)) <= MAX_LISTED_TOKENS:
            return ids
    raise RequestError(
        f"inputs has more than the {MAX_LISTED_TOKENS} tokens that are listed. Send it in parts.",
        "inputs",
    )


def _span(tokenizer: Tokenizer, token: int, data: bytes, at: int) -> tuple[int, int]:
    piece = tokenizer.bytes_of(token)
    if tokenizer.adds_space and not data.startswith(piece, at):
        piece = piece.removeprefix(b" ")
    if token in tokenizer.control_ids and not at and not data.startswith(piece):
        return 0, 0
    # A normalizer may have rewritten the last few bytes, which no token then spells.
    start = data.find(piece, at, at + len(piece) + _LOOK_AHEAD)
    return (at, at) if start < 0 else (start, start + len(piece))
