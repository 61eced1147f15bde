"""Text to token ids and back, for a `tokenizer.json` or a GGUF file."""

from router.tokenizer.detokenizer import Detokenizer
from router.tokenizer.protocol import Tokenizer, TooManyTokensError

__all__ = ["Detokenizer", "Tokenizer", "TooManyTokensError"]
