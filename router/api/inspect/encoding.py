"""JSON for values that hold large arrays of float32."""

from collections.abc import Mapping

import numpy as np
from pydantic_core import to_json

from cluster.protocol.inspection import Values

# The fewest digits that give every float32 back. As Python's floats they would take 17.
_NUMBER = b"%.9g"


def encode(value: object) -> bytes:
    """Mappings and tuples may hold arrays, and lists may not. What is not finite becomes null.

    It works a row at a time, so a thread that calls it never keeps the GIL for long.
    """
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return _numbers(value)
    if isinstance(value, np.ndarray | tuple):
        return b"[%b]" % b",".join(map(encode, value))
    if isinstance(value, Mapping):
        return b"{%b}" % b",".join([encode(k) + b":" + encode(v) for k, v in value.items()])
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def rounded(value: float) -> float:
    """A single number, as an array would show it."""
    return float(_NUMBER % value)


def _numbers(values: Values) -> bytes:
    numbers = np.where(np.isfinite(values), values, np.nan).tolist()
    text = (_NUMBER + b",") * len(numbers) % tuple(numbers)
    return b"[%b]" % text[:-1].replace(b"nan", b"null")
