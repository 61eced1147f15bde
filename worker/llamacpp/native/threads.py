"""ggml's thread pool, which the binding leaves out."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llama_cpp import llama_cpp as llama

MAX_THREADS = 512  # GGML_MAX_N_THREADS


class _PoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", ctypes.c_bool * MAX_THREADS),
        ("n_threads", ctypes.c_int),
        ("prio", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


def _function(name: str, result: Any, pointers: int) -> Any:
    """One that takes only pointers."""
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * pointers)((name, llama._lib))


@contextmanager
def thread_pool(threads: int) -> Iterator[int]:
    """Without a pool, a build that lacks OpenMP starts and joins its threads at every step."""
    params = _PoolParams(n_threads=threads, poll=50)  # ggml's defaults
    pool = _function("ggml_threadpool_new", ctypes.c_void_p, 1)(ctypes.byref(params))
    try:
        yield pool
    finally:
        _function("ggml_threadpool_free", None, 1)(pool)


def attach(context: llama.llama_context_p, pool: int) -> None:
    _function("llama_attach_threadpool", None, 3)(context, pool, None)
