"""Finds and opens the compiled libraries."""

import ctypes
import os
from functools import cache
from pathlib import Path

from cluster.errors import EngineError
from worker.llamacpp.kernels import build


@cache
def open_library(name: str) -> ctypes.CDLL:
    # The variable names another build, such as one with a sanitizer.
    folder = os.environ.get("TOKENYARD_KERNELS_FOLDER") or Path(__file__).parent
    try:
        return ctypes.CDLL(str(Path(folder, build.file_name(name))))
    except OSError as error:
        raise EngineError(f"Tokenyard's kernels are missing ({error}): install it again.") from None


def instruction_sets() -> list[str]:
    """Those that have a library, and that this CPU runs. The fastest is first."""
    runs = open_library("portable").tokenyard_cpu_runs
    runs.restype = ctypes.c_bool
    return [name for name in build.libraries() if name != "portable" and runs(name.encode())]
