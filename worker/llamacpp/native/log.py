"""llama.cpp's log, the only place where it gives the reason for a failure or a buffer's size."""

import ctypes
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llama_cpp import llama_cpp as llama

logger = logging.getLogger(__package__)

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_ALLOCATION = re.compile(r"(?:: size|compute buffer size|state buffer size) = +([\d.]+) MiB")

_listener = threading.local()


class Log(list[tuple[int, str]]):
    """Lines, each with its level."""

    @property
    def reason(self) -> str:
        # The first error is the cause, and later ones only pass it up. Each starts with a C name.
        first = next((line for level, line in self if level == _ERROR), "it gave no reason")
        return re.sub(r"^\w+: ", "", first).rstrip(".")

    @property
    def allocated_bytes(self) -> float:
        return sum(float(size) for _, line in self for size in _ALLOCATION.findall(line)) * 2**20


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    logger.debug("%s", line)
    getattr(_listener, "log", []).append((level, line))


LOG_CALLBACK = llama.llama_log_callback(_on_log)


@contextmanager
def listening() -> Iterator[Log]:
    """Collect what llama.cpp logs from this thread."""
    llama.llama_log_set(LOG_CALLBACK, ctypes.c_void_p())
    log = _listener.log = Log()
    try:
        yield log
    finally:
        del _listener.log
