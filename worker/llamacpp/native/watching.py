"""Contexts whose graphs are watched as they run."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as llama

from cluster.protocol.inspection import Values
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner

RUN = 32  # The most tokens in one step, for which the replica's other streams wait.

_TYPES = {llama.GGML_TYPE_F32: np.float32, llama.GGML_TYPE_I32: np.int32}
_MUST_BE_COMPUTED = 16  # GGML_TENSOR_FLAG_COMPUTE


class _Tensor(ctypes.Structure):
    """`ggml_tensor`, as far as its name."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )

    def view(self) -> Any:
        """Its memory, which later nodes of the graph overwrite. ggml's axes run the other way."""
        kind = np.dtype(_TYPES[self.type])
        shape, strides = self.ne[::-1], self.nb[::-1]
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (last + kind.itemsize)).from_address(self.data)
        return np.ndarray(shape, kind, memoryview(memory), strides=strides)


# llama.cpp first asks of each node whether it is wanted, and shows it once computed if so.
_Watcher = Callable[[_Tensor, bool], bool]


class _Context:
    """One sequence, whose positions lie in order in the cache, as attention's columns then do."""

    def __init__(
        self,
        model: LlamaModel,
        threads: int,
        length: int,
        adapter: int | None,
        watcher: _Watcher | None,
    ) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx = max(length, RUN)
        params.n_batch = params.n_ubatch = RUN
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = True
        # Flash attention never forms the weights, and a half-precision cache would blur them.
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        if watcher:
            params.cb_eval = self._callback = llama.ggml_backend_sched_eval_callback(
                lambda node, asking, _: watcher(_Tensor.from_address(node), asking)
            )
        self._length = 0
        with ExitStack() as stack:
            self._runner = stack.enter_context(closing(Runner(model, params, RUN)))
            self._runner.use(adapter or 0)
            self.close = stack.pop_all().close

    def feed(self, tokens: Sequence[int], rows: int) -> Values:
        """The logits of the last `rows` tokens: a view, which is valid until the next call."""
        self._runner.compute(self._runner.fill(0, 0, self._length, tokens, rows))
        self._length += len(tokens)
        return self._runner.logits(rows)

    def clear(self) -> None:
        self._runner.clear()
        self._length = 0

    def cached_bytes(self) -> int:
        return int(llama.llama_state_seq_get_size(self._runner.pointer, llama.llama_seq_id(0)))


class Recorder:
    """Computes a sequence, and keeps the tensors whose names are `wanted`."""

    def __init__(
        self,
        model: LlamaModel,
        threads: int,
        length: int,
        adapter: int | None,
        wanted: Callable[[str], bool] | None,
    ) -> None:
        self._wanted = wanted
        self._tensors: dict[str, Values] | None = None
        context = _Context(model, threads, length, adapter, self._watch if wanted else None)
        self.feed, self.cached_bytes, self.close = context.feed, context.cached_bytes, context.close

    def record(self, token: int) -> tuple[Values, dict[str, Values]]:
        """Feed one token, for its logits and tensors. Of those that share a name, the last."""
        tensors = self._tensors = {}
        logits = self.feed([token], 1)[0]
        self._tensors = None
        return logits, tensors

    def _watch(self, node: _Tensor, asking: bool) -> bool:
        if self._tensors is None or self._wanted is None:
            return False
        if asking:
            return node.type in _TYPES and self._wanted(node.name.decode())
        self._tensors[node.name.decode()] = node.view().astype(np.float32, order="C")
        return True


class InspectionContext:
    """Reads hidden states as the model reads its last, whatever its norm, head and quantisation.

    It runs the model's own graph with the blocks switched off, and the states written over the
    last block's output.
    """

    def __init__(
        self, model: LlamaModel, threads: int, adapter: int | None, last_output: str
    ) -> None:
        self._last_output = last_output.encode()
        self._states: Values | None = None
        self._context = _Context(model, threads, RUN, adapter, self._watch)
        self.close = self._context.close

    def logits(self, states: Values) -> Values:
        """Of at most `RUN` states: a view, which is valid until the next call."""
        self._states = states
        self._context.clear()
        return self._context.feed([0] * len(states), len(states))

    def _watch(self, node: _Tensor, asking: bool) -> bool:
        if self._states is None:  # Past the last block.
            return False
        if asking:
            node.flags &= ~_MUST_BE_COMPUTED
            return bool(node.name == self._last_output)
        node.view()[...] = self._states
        self._states = None
        return True
