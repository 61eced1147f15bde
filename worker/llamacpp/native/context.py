"""The context that generates."""

import ctypes
from contextlib import ExitStack
from typing import Any

from llama_cpp import llama_cpp as llama

from cluster.errors import EngineError
from worker.llamacpp.core.positions import Spans
from worker.llamacpp.core.scheduler import Chunk
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner
from worker.llamacpp.native.shape import Shape, generation_params
from worker.llamacpp.sampling.sampler import Floats

_FLOATS = ctypes.POINTER(ctypes.c_float)
_POSITIONS = ctypes.POINTER(llama.llama_pos)


class Context:
    """A KV cache, which is the `Memory` of `Slots`, and the means to compute a step in it."""

    def __init__(self, model: LlamaModel, shape: Shape, cells: int) -> None:
        params = generation_params(model, shape, cells)
        self.slots: int = params.n_seq_max
        self.adapter = 0
        self._model = model
        self._window: int = llama.llama_model_n_swa(model.pointer)
        # `Slots` counts tokens and llama.cpp positions, which media can set apart.
        self._spans = [Spans()] * self.slots
        with ExitStack() as stack:
            runner = self._runner = Runner(model, params, params.n_batch)
            stack.callback(runner.close)
            self._pointer, self._memory = runner.pointer, runner.memory
            self._media_batch: Any = llama.llama_batch_ext_init(self._pointer)
            stack.callback(llama.llama_batch_ext_free, self._media_batch)
            self.divisible = self._warm_up()
            self.close = stack.pop_all().close

    def _warm_up(self) -> bool:
        """Page the weights in, and find out by trying whether a slot can lose its last token."""
        self._runner.compute(self._runner.fill(0, 0, 0, [0, 0], 1))
        divisible = bool(llama.llama_memory_seq_rm(self._memory, 0, 1, -1))
        self.cut(0, 0)
        return divisible

    @property
    def takes_drafts(self) -> bool:
        """Whether tokens that were computed on trial can always be removed again."""
        return self.divisible and not (self._model.recurrent or self._window)

    def use(self, adapter: int) -> None:
        """Compute with this adapter from now on, or with none if it is 0."""
        if adapter != self.adapter:
            self._runner.use(adapter)
            self.adapter = adapter

    def free_adapter(self, adapter: int) -> None:
        if adapter == self.adapter:
            self.use(0)
        self._model.free_adapter(adapter)

    def decode(self, chunks: list[Chunk]) -> Floats:
        """The chunks' rows of logits, in order: a view, which is valid until the next call."""
        size = rows = 0
        for chunk in chunks:
            spans = self._spans[chunk.slot] = chunk.sequence.spans
            if chunk.tokens[0] < 0:
                self._decode_media(chunk)
                continue
            position = spans.position(chunk.start)
            size = self._runner.fill(size, chunk.slot, position, chunk.tokens, chunk.rows)
            rows += chunk.rows
        if size:
            self._runner.compute(size)
        return self._runner.logits(rows)

    def _decode_media(self, chunk: Chunk) -> None:
        """A batch of its own: not every model mixes ids with embeddings, and none two masks."""
        span, batch = chunk.sequence.spans.at(chunk.start), self._media_batch
        assert span
        part = slice(chunk.start - span.start, chunk.end - span.start)
        rows = chunk.sequence.embeddings[chunk.tokens[0]][part]
        llama.llama_batch_ext_clear(batch)
        for row, position in zip(rows, span.positions[part], strict=True):
            embedding = llama.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            index = llama.llama_batch_ext_add_embd(batch, chunk.slot, embedding)
            llama.llama_batch_ext_set_pos(batch, index, position.ctypes.data_as(_POSITIONS))
        llama.llama_set_causal_attn(self._pointer, span.causal)
        status = llama.llama_process(self._pointer, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        llama.llama_set_causal_attn(self._pointer, True)
        if status:
            raise EngineError(f"llama_process returned {status}; the debug log has the reason.")

    def can_rewind(self, slot: int, length: int) -> bool:
        spans = self._spans[slot]
        if not (self.divisible and spans.can_cut(length)):
            return False
        # llama.cpp overwrites cells that a sliding window has passed, whenever it likes.
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, spans.boundary(length) - self._window)

    def cut(self, slot: int, length: int) -> None:
        if not llama.llama_memory_seq_rm(
            self._memory, slot, self._spans[slot].boundary(length), -1
        ):
            raise EngineError(f"llama.cpp could not cut a sequence to {length} tokens.")

    def share(self, source: int, target: int, length: int) -> None:
        spans = self._spans[target] = self._spans[source]
        llama.llama_memory_seq_cp(self._memory, source, target, 0, spans.boundary(length))
