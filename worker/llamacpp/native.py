"""llama.cpp's C API, as a model and a pooler.

Raw pointers go no further than `context` and the other modules that are named `native`.
"""

import ctypes
import logging
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as llama
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from cluster.errors import EngineError, ModelError
from cluster.vocabulary import as_wordpiece
from worker.llamacpp.scheduler import SCORING_ROWS
from worker.llamacpp.sizing import CELL_MULTIPLE, Footprint

logger = logging.getLogger(__name__)

MAX_SLOTS = 256  # LLAMA_MAX_SEQ
MAX_THREADS = 512  # GGML_MAX_N_THREADS
_ADDED = (
    llama.LLAMA_TOKEN_ATTR_CONTROL
    | llama.LLAMA_TOKEN_ATTR_UNKNOWN
    | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
)
_LOG_ERROR = 4  # GGML_LOG_LEVEL_ERROR
# The log is the only place where the C API tells the size of a cache or of a compute buffer.
_ALLOCATION = re.compile(r"(?:: size|compute buffer size|state buffer size) = +([\d.]+) MiB")

_listener = threading.local()
_Log = list[tuple[int, str]]


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    logger.debug("%s", line)
    getattr(_listener, "log", []).append((level, line))


_LOG_CALLBACK = llama.llama_log_callback(_on_log)


@contextmanager
def _listening() -> Iterator[_Log]:
    """Collect what llama.cpp logs from this thread."""
    llama.llama_log_set(_LOG_CALLBACK, ctypes.c_void_p())
    log: _Log = []
    _listener.log = log
    try:
        yield log
    finally:
        del _listener.log


def _reason(log: _Log) -> str:
    # The first error is the cause, and later ones only pass it up. Each starts with a C name.
    first = next((line for level, line in log if level == _LOG_ERROR), "it gave no reason")
    return re.sub(r"^\w+: ", "", first).rstrip(".")


def _allocated(log: _Log) -> float:
    return sum(float(size) for _, line in log for size in _ALLOCATION.findall(line)) * 2**20


@dataclass(frozen=True, slots=True)
class Shape:
    """What a context is built for, apart from the size of its cache."""

    max_sequences: int
    step_tokens: int
    threads: int
    span_tokens: int = 0  # The most tokens of an image that must share one batch.


class Model:
    def __init__(self, path: Path, *, dry: bool = False) -> None:
        """A dry model has no weights, and its contexts allocate nothing."""
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        if dry:
            params.no_alloc = True
            params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        with _listening() as log:
            llama.llama_backend_init()
            pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise ModelError(
                f"llama.cpp cannot load {path}: {_reason(log)}. "
                "Check that it is a complete GGUF file of a supported architecture."
            )
        vocabulary = llama.llama_model_get_vocab(pointer)
        assert vocabulary
        self._path, self._pointer, self._vocabulary = path, pointer, vocabulary
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(vocabulary)
        self.adapters: dict[int, Any] = {}
        self.trained_length: int = llama.llama_model_n_ctx_train(pointer)

    def spellings(self) -> dict[int, str]:
        vocabulary = self._vocabulary
        spellings = {
            token: llama.llama_vocab_get_text(vocabulary, token).decode(errors="replace")
            for token in range(self.vocabulary_size)
        }
        if llama.llama_vocab_type(vocabulary) != llama.LLAMA_VOCAB_TYPE_WPM:
            return spellings
        return {
            token: as_wordpiece(text, bool(llama.llama_vocab_get_attr(vocabulary, token) & _ADDED))
            for token, text in spellings.items()
        }

    def guidance(self) -> LLTokenizer:
        """A tokenizer as `GrammarMask` wants it, for use only while the model is open."""
        end = self.vocabulary_size
        return lltokenizer_from_vocab(self._vocabulary, n_vocab=end + 1, eos_token=end)

    def load_adapter(self, handle: int, path: Path) -> None:
        """Closing the model frees the adapters that it still has."""
        with _listening() as log:
            pointer = llama.llama_adapter_lora_init(self._pointer, os.fsencode(path))
        if not pointer:
            raise ModelError(_reason(log))
        self.adapters[handle] = pointer

    def close(self) -> None:
        llama.llama_model_free(self._pointer)

    def _slots(self, shape: Shape) -> int:
        # Spare slots keep prefixes for nothing, except where each has a recurrent state of its own.
        pointer = self._pointer
        if llama.llama_model_is_recurrent(pointer) or llama.llama_model_is_hybrid(pointer):
            return shape.max_sequences
        return min(MAX_SLOTS, shape.max_sequences + max(8, shape.max_sequences))

    def _rows(self, shape: Shape) -> int:
        return max(self._slots(shape), shape.max_sequences + SCORING_ROWS)

    def _new_context(self, shape: Shape, cells: int) -> tuple[llama.llama_context_p, _Log]:
        params = llama.llama_context_default_params()
        params.n_ctx = math.ceil(cells / CELL_MULTIPLE) * CELL_MULTIPLE
        params.n_seq_max = self._slots(shape)
        params.n_outputs_max = self._rows(shape)
        params.n_batch = params.n_ubatch = max(
            shape.step_tokens, shape.span_tokens, self._rows(shape)
        )
        params.n_threads = params.n_threads_batch = shape.threads
        params.kv_unified = True
        # Sliding-window layers get as many cells as the others, so one count holds for all.
        params.swa_full = True
        context, log = self._start(params)
        if not llama.llama_get_memory(context) or llama.llama_model_has_encoder(self._pointer):
            llama.llama_free(context)
            raise ModelError(
                f"{self._path} is not a decoder-only model, and names no pooling for embeddings: "
                "serve another."
            )
        return context, log

    def _start(self, params: llama.llama_context_params) -> tuple[llama.llama_context_p, _Log]:
        with _listening() as log:
            context = llama.llama_init_from_model(self._pointer, params)
        if not context:
            raise ModelError(f"llama.cpp cannot run {self._path}: {_reason(log)}.")
        return context, log


def measure(path: Path, shape: Shape) -> Footprint:
    """Have llama.cpp lay out two contexts without allocating them: it knows every architecture."""
    few, many = 4096, 65536
    with closing(Model(path, dry=True)) as model:

        def size_with(cells: int) -> float:
            context, log = model._new_context(shape, cells)
            llama.llama_free(context)
            return _allocated(log)

        small, large = size_with(few), size_with(many)
        per_token = (large - small) / (many - few)
        logits = 4 * model._rows(shape) * model.vocabulary_size
        return Footprint(
            trained_length=model.trained_length,
            weights=llama.llama_model_size(model._pointer),
            buffers=math.ceil(small - few * per_token) + logits,
            per_token=math.ceil(per_token),
        )


class _Batch:
    def __init__(self, size: int) -> None:
        self._batch = llama.llama_batch_init(size, 0, 1)
        fields: Any = self._batch
        self._tokens = np.ctypeslib.as_array(fields.token, (size,))
        self._positions = np.ctypeslib.as_array(fields.pos, (size,))
        self._wanted = np.ctypeslib.as_array(fields.logits, (size,))
        np.ctypeslib.as_array(fields.n_seq_id, (size,))[:] = 1
        self._slot_ids = [fields.seq_id[index] for index in range(size)]
        self._counting = np.arange(size, dtype=np.int32)

    def fill(self, at: int, slot: int, start: int, tokens: Sequence[int], rows: int) -> int:
        end = at + len(tokens)
        self._tokens[at:end] = tokens
        self._positions[at:end] = self._counting[: len(tokens)] + start
        self._wanted[at : end - rows] = False
        self._wanted[end - rows : end] = True
        for slot_ids in self._slot_ids[at:end]:
            slot_ids[0] = slot
        return end

    def compute(self, context: llama.llama_context_p, size: int) -> None:
        self._batch.n_tokens = size
        if status := llama.llama_decode(context, self._batch):
            raise EngineError(f"llama_decode returned {status}; the debug log has the reason.")

    def close(self) -> None:
        llama.llama_batch_free(self._batch)


class Pooler:
    """The context of an embedding model, which computes whole inputs in one step."""

    def __init__(self, model: Model, shape: Shape, longest: int) -> None:
        size = max(longest, shape.step_tokens, shape.max_sequences)
        params = llama.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx = params.n_batch = params.n_ubatch = size
        params.n_seq_max = shape.max_sequences
        params.n_threads = params.n_threads_batch = shape.threads
        self._width: int = llama.llama_model_n_embd_out(model._pointer)
        with ExitStack() as stack:
            pool = stack.enter_context(_thread_pool(shape.threads))
            self._pointer, _ = model._start(params)
            stack.callback(llama.llama_free, self._pointer)
            _function("llama_attach_threadpool", None, 3)(self._pointer, pool, None)
            self._batch = stack.enter_context(closing(_Batch(size)))
            self.embed([(0,)])  # Pages the weights in.
            self.close = stack.pop_all().close

    def embed(self, inputs: Sequence[Sequence[int]]) -> list[bytes]:
        # A decoder that was trained to embed has a KV cache, and an encoder none.
        if memory := llama.llama_get_memory(self._pointer):
            llama.llama_memory_clear(memory, False)
        size = 0
        for slot, ids in enumerate(inputs):
            size = self._batch.fill(size, slot, 0, ids, len(ids))
        self._batch.compute(self._pointer, size)
        rows: list[Any] = [
            llama.llama_get_embeddings_seq(self._pointer, slot) for slot in range(len(inputs))
        ]
        return [np.ctypeslib.as_array(row, (self._width,)).astype("<f4").tobytes() for row in rows]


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
    """A function that the binding leaves out, and that takes only pointers."""
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * pointers)((name, llama._lib))


@contextmanager
def _thread_pool(threads: int) -> Iterator[int]:
    """Without a pool, a build that lacks OpenMP starts and joins its threads at every step."""
    params = _PoolParams(n_threads=threads, poll=50)  # ggml's defaults
    pool = _function("ggml_threadpool_new", ctypes.c_void_p, 1)(ctypes.byref(params))
    try:
        yield pool
    finally:
        _function("ggml_threadpool_free", None, 1)(pool)
