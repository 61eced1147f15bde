"""The sampler's passes over the vocabulary. `src/sampling.cpp` says what each does."""

import ctypes
from ctypes import c_double, c_float, c_int, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

from worker.llamacpp.kernels.libraries import instruction_sets, open_library

Floats = NDArray[np.float32]

_BLOCK = 256


@cache
def _library() -> ctypes.PyDLL:
    # These calls keep the GIL, as getting it back could take longer than they do.
    opened = open_library(next(iter(instruction_sets()), "portable"))
    library = ctypes.PyDLL(opened._name, handle=opened._handle)
    library.tokenyard_weigh.restype = c_float
    library.tokenyard_weigh.argtypes = c_void_p, c_int, c_float, c_double, c_int, c_double, c_void_p
    library.tokenyard_draw.argtypes = c_void_p, c_int, c_void_p, c_void_p
    return library


def weigh(
    scores: Floats, temperature: float, min_p: float = 0, top_k: int = 0, top_p: float = 1
) -> tuple[Floats, float]:
    """Each token's weight, and the best score. The weights mean nothing unless that is finite."""
    scores = np.ascontiguousarray(scores, np.float32)
    weights, size = np.empty_like(scores), len(scores)
    best = _library().tokenyard_weigh(
        scores.ctypes.data, size, temperature, min_p, min(top_k, size), top_p, weights.ctypes.data
    )
    return weights, best


def draw(weights: Floats, random: np.random.Generator) -> tuple[int, float]:
    """A token, and the time in which it won its race."""
    distances = random.standard_exponential(-(-len(weights) // _BLOCK) + _BLOCK)
    time = c_double()
    token = _library().tokenyard_draw(
        weights.ctypes.data, len(weights), distances.ctypes.data, ctypes.byref(time)
    )
    return token, time.value
