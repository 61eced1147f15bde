"""Finished grammars, kept because an agent sends the same tools with every request."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from threading import Lock
from weakref import WeakKeyDictionary

from router.tokenizer import Tokenizer

# For each tokenizer.
MAX_GRAMMARS = 256
MAX_CHARACTERS = 16 << 20

_kept: WeakKeyDictionary[Tokenizer, OrderedDict[bytes, str | None]] = WeakKeyDictionary()
_lock = Lock()  # Prompts are prepared in threads.


def cached(tokenizer: Tokenizer, inputs: object, build: Callable[[], str | None]) -> str | None:
    """`inputs` must show in its `repr` all that `build` depends on."""
    try:
        key = hashlib.sha256(repr(inputs).encode()).digest()
    except RecursionError:
        return build()
    with _lock:
        grammars = _kept.setdefault(tokenizer, OrderedDict())
        if key in grammars:
            grammars.move_to_end(key)
            return grammars[key]
    grammar = build()
    with _lock:
        grammars[key] = grammar
        size = sum(len(kept or "") for kept in grammars.values())
        while len(grammars) > MAX_GRAMMARS or size > MAX_CHARACTERS:
            size -= len(grammars.popitem(last=False)[1] or "")
    return grammar
