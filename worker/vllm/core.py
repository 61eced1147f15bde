"""Our part of vLLM's engine-core process, where the scheduler and the grammars live.

vLLM has no registry of grammar backends. It does build the caller's executor class in that process
before anything else, so the executor is what carries ours there, and on to the workers.
"""

import multiprocessing
import os
import signal
import threading
from typing import Any

import vllm.v1.structured_output
from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from worker.vllm import tap
from worker.vllm.adapter_check import load_adapter
from worker.vllm.masks import Masks, Rules


class MaskBackend(GuidanceBackend):  # type: ignore[misc]
    def compile_grammar(self, request_type: Any, grammar_spec: str, **_: Any) -> Masks:
        return Masks(Rules.unpack(grammar_spec), self.ll_tokenizer)


class _Executor(Executor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any) -> None:
        _move_in()
        super().__init__(vllm_config)
        self.collective_rpc(tap.install)

    def add_lora(self, lora_request: Any) -> bool:
        for refusal in self.collective_rpc(load_adapter, args=(lora_request,)):
            if refusal:
                self.remove_lora(lora_request.lora_int_id)
                raise ValueError(refusal)
        return True


class OneProcess(_Executor, UniProcExecutor):  # type: ignore[misc]
    pass


class ProcessPerGpu(_Executor, MultiprocExecutor):  # type: ignore[misc]
    pass


EXECUTORS = {"uni": OneProcess, "mp": ProcessPerGpu}


def _move_in() -> None:
    vllm.v1.structured_output.GuidanceBackend = MaskBackend
    StructuredOutputGrammar.register(Masks)  # The scheduler of vLLM 0.26 asserts the type.
    threading.Thread(target=_end_with_replica, name="end-with-replica", daemon=True).start()


def _end_with_replica() -> None:
    """A core that outlived a killed replica would keep the GPU from its replacement."""
    if replica := multiprocessing.parent_process():
        replica.join()
        os.kill(os.getpid(), signal.SIGTERM)
