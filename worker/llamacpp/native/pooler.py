"""The context of an embedding model, which computes whole inputs in one step."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as llama

from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner
from worker.llamacpp.native.shape import Shape


class Pooler:
    def __init__(self, model: LlamaModel, shape: Shape, longest: int) -> None:
        size = max(longest, shape.step_tokens, shape.max_sequences)
        params = llama.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx = params.n_batch = params.n_ubatch = size
        params.n_seq_max = shape.max_sequences
        params.n_threads = params.n_threads_batch = shape.threads
        self._width: int = llama.llama_model_n_embd_out(model.pointer)
        with ExitStack() as stack:
            self._runner = stack.enter_context(closing(Runner(model, params, size)))
            self.embed([(0,)])  # Pages the weights in.
            self.close = stack.pop_all().close

    def embed(self, inputs: Sequence[Sequence[int]]) -> list[bytes]:
        runner, size = self._runner, 0
        runner.clear()  # A decoder that was trained to embed has a KV cache.
        for slot, ids in enumerate(inputs):
            size = runner.fill(size, slot, 0, ids, len(ids))
        runner.compute(size)
        rows: list[Any] = [
            llama.llama_get_embeddings_seq(runner.pointer, slot) for slot in range(len(inputs))
        ]
        return [np.ctypeslib.as_array(row, (self._width,)).astype("<f4").tobytes() for row in rows]
