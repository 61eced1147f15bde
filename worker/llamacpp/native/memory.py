"""A context's KV cache: its cells, and the state that some models keep beside them.

Full attention has a cell for each token. Recurrent and sliding-window layers have a state
instead, which llama.cpp calls partial, and which is only good at the end of its sequence.
"""

import ctypes
import logging
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as llama

from cluster.errors import EngineError
from worker.llamacpp.core.positions import Spans
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner

logger = logging.getLogger(__name__)

_ALL, _STATE = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
# llama.cpp aborts the process if a part of one of their sequences is copied.
_INDIVISIBLE = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


class KvMemory:
    """The `Memory` of `Slots`. Blocks pass through a spare sequence id, if there is one."""

    def __init__(self, model: LlamaModel, runner: Runner, ids: int, max_sequences: int) -> None:
        self._runner, self._memory = runner, runner.memory
        self.slots = max(max_sequences, ids - 1)
        self._spare = ids - 1
        # `Slots` counts tokens and llama.cpp positions, which media can set apart.
        self.spans = [Spans()] * self.slots
        # A window as long as the context never hides a cell.
        self.window = model.window if model.recurrent or model.window < model.context_length else 0
        self.stateful = model.recurrent or self.window > 0
        self.token_bytes = 0
        self._far = model.trained_length
        self._no_state, self._far_state = self._get(0, _STATE), bytearray()
        self._compute(self._far if self.window else 0, 1)  # Which also pages the weights in.
        if self.window:
            self._far_state = self._get(0, _STATE)
        runner.clear()
        self.can_copy = ids > self.slots and model.architecture not in _INDIVISIBLE
        self.can_copy = self.can_copy and self._survives_a_copy()
        self.divisible = self.can_copy or not self.stateful
        if not self.can_copy:
            logger.warning(
                "Prefixes stay in this replica's own KV cache: llama.cpp cannot save parts of "
                "this model's sequences, or max_sequences leaves no sequence id to do it with."
            )

    def can_cut(self, slot: int, length: int) -> bool:
        return self.divisible and self.spans[slot].can_cut(length)

    def cut(self, slot: int, length: int) -> None:
        if length:
            self._drop_state(slot)
        self._remove(slot, self._position(slot, length))

    def share(self, source: int, target: int, length: int) -> None:
        self.spans[target] = self.spans[source]
        llama.llama_memory_seq_cp(self._memory, source, target, 0, self._position(source, length))
        self._drop_state(target)

    def save_cells(self, slot: int, start: int, end: int) -> bytearray:
        first, last = self._position(slot, start), self._position(slot, end)
        llama.llama_memory_seq_cp(self._memory, slot, self._spare, first, last)
        self._drop_state(self._spare)
        data = self._get(self._spare, _ALL)
        self._remove(self._spare, 0)
        return data

    def load_cells(self, slot: int, spans: Spans, data: bytes | bytearray) -> bool:
        # llama.cpp empties the sequence that it loads into.
        if loaded := self._set(self._spare, data, _ALL):
            self.spans[slot] = spans
            llama.llama_memory_seq_cp(self._memory, self._spare, slot, -1, -1)
        self._remove(self._spare, 0)
        return loaded

    def save_state(self, slot: int) -> bytearray:
        return self._get(slot, _STATE)

    def load_state(self, slot: int, data: bytes | bytearray) -> bool:
        return self._set(slot, data, _STATE)

    def _drop_state(self, slot: int) -> None:
        """llama.cpp has no call for this, so another state is loaded in its place.

        An empty one ends a recurrent state, but leaves a window as it was. That is replaced by a
        window of one cell, at a position that no sequence has, and which can therefore be removed.
        """
        if not self.stateful:
            return
        states = (self._far_state, self._no_state) if self.window else (self._no_state,)
        if not all(self._set(slot, state, _STATE) for state in states):
            raise EngineError("llama.cpp could not drop a sequence's state.")
        if self.window:
            self._remove(slot, self._far)

    def _survives_a_copy(self) -> bool:
        """Each kind of memory writes its own format, so a sequence is saved and loaded on trial."""
        try:
            self._compute(0, 2)
            blocks, state = [self.save_cells(0, n, n + 1) for n in (0, 1)], self.save_state(0)
            self.token_bytes = len(blocks[0])
            expected = self._compute(2, 1)
            # Loaded cells must not be right only because they land where they were.
            self._runner.clear()
            self._compute(4, 3)
            self._runner.clear()
            loaded = all(self.load_cells(0, Spans(), block) for block in blocks)
            loaded = loaded and (not self.stateful or self.load_state(0, state))
            return loaded and np.allclose(self._compute(2, 1), expected, 1e-2, 1e-2, equal_nan=True)
        except EngineError:
            return False
        finally:
            self._runner.clear()

    def _compute(self, start: int, count: int) -> Any:
        self._runner.compute(self._runner.fill(0, 0, start, range(start % 8, start % 8 + count), 1))
        return self._runner.logits(1).copy()

    def _position(self, slot: int, length: int) -> int:
        return self.spans[slot].boundary(length)

    def _remove(self, slot: int, start: int) -> None:
        if not llama.llama_memory_seq_rm(self._memory, slot, start, -1):
            raise EngineError(f"llama.cpp could not cut a sequence at position {start}.")

    def _get(self, slot: int, part: int) -> bytearray:
        context, flags = self._runner.pointer, llama.llama_state_seq_flags(part)
        sequence = llama.llama_seq_id(slot)
        data = bytearray(llama.llama_state_seq_get_size_ext(context, sequence, flags))
        if not llama.llama_state_seq_get_data_ext(context, _at(data), len(data), sequence, flags):
            raise EngineError("llama.cpp could not save a sequence; the debug log has the reason.")
        return data

    def _set(self, slot: int, data: bytes | bytearray, part: int) -> bool:
        sequence, flags = llama.llama_seq_id(slot), llama.llama_state_seq_flags(part)
        read = llama.llama_state_seq_set_data_ext(
            self._runner.pointer, _at(data), len(data), sequence, flags
        )
        return bool(read == len(data))


def _at(data: bytes | bytearray) -> Any:
    return np.frombuffer(data, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
