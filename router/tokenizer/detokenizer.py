"""Token ids to text, as they arrive."""

import codecs

from router.tokenizer.protocol import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of a character until it is whole.

    SentencePiece spells a text's first word with a space that is not part of it. `starts_text`
    drops that space: right for a chat reply or an echoed prompt, wrong for a continuation.
    """

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._decoder = _Decoder("replace")
        self._drop_space = starts_text and tokenizer.adds_space

    def push(self, token: int) -> str:
        piece = self._tokenizer.bytes_of(token)
        if self._drop_space and piece and token not in self._tokenizer.control_ids:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """End the text. All that can be pending is a character cut short, which is dropped."""
        self._decoder.reset()
        return ""
