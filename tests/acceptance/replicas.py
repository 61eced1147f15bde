"""Real vLLM engines that ask each other for prefixes, without Ray between them."""

import asyncio
import multiprocessing
import pickle
from dataclasses import dataclass, replace

import psutil
import pytest

from cluster.errors import UnavailableError
from cluster.models.files import ModelFiles
from cluster.protocol.engine import GenerateRequest
from cluster.protocol.prefix import PrefixKeys
from tests.worker.engines import on_this_machine, run
from worker.vllm import launch
from worker.vllm.cache import connectors
from worker.vllm.engine import VllmEngine

BLOCK, KV_TOKENS = 32, 1024
_ON_CPU = {"spec_name": "CpuTieringSpec", "spec_module_path": "tests.acceptance.cpu_offload"}


@dataclass
class Replica:
    engine: VllmEngine
    core: psutil.Process

    async def run(self, request, **changes):
        return await run(self.engine, replace(request, **changes))

    async def tiers(self, request: GenerateRequest):
        """Of each block of the request's prompt."""
        blocks = await self.engine.cache.blocks()
        return [blocks.get(key) for key in PrefixKeys(request).keys[1:]]

    async def stats(self):
        await self.engine.cache.blocks()
        return self.engine.load().cache


class Fleet:
    def __init__(self, folder):
        self.replicas, self._folder = {}, folder
        self.after_answer = None  # Is given each answer, and returns the one to deliver.

    async def start(self, name, cache, **engine_args):
        import torch

        on_gpu, survey = bool(torch.version.cuda), launch.survey
        # Several share the GPU, where vLLM's LoRA kernels take only half precision.
        device = {"dtype": "float16", "gpu_memory_utilization": 0.2} if on_gpu else {}
        sizes = {"block_size": BLOCK, "num_gpu_blocks_override": KV_TOKENS // BLOCK}
        earlier = set(multiprocessing.active_children())
        with on_this_machine(), pytest.MonkeyPatch.context() as patch:
            patch.delenv(connectors.HOST_VARIABLE, raising=False)
            if not on_gpu:
                patch.setattr(launch, "survey", lambda *it: replace(survey(*it), offloads=True))
                patch.setattr(connectors, "TIERED_SPEC", _ON_CPU)
            engine = await VllmEngine.start(
                ModelFiles(str(self._folder), self._folder),
                context_length=KV_TOKENS * 3 // 4,
                max_sequences=4,
                max_adapters=1,
                gpus=int(on_gpu),
                trust_remote_code=False,
                engine_args=device | sizes | {"enforce_eager": True} | engine_args,
                cache=cache,
            )
        engine.cache.connect(self._ask)
        (core,) = set(multiprocessing.active_children()) - earlier
        self.replicas[name] = Replica(engine, psutil.Process(core.pid))
        return self.replicas[name]

    async def _ask(self, name, question):
        if name not in self.replicas:
            raise UnavailableError(f"{name} is gone.")
        answer = await self.replicas[name].engine.cache.answer(pickle.loads(pickle.dumps(question)))
        answer = pickle.loads(pickle.dumps(answer))
        return self.after_answer(answer) if self.after_answer and answer else answer

    async def close(self):
        await asyncio.gather(*(replica.engine.close() for replica in self.replicas.values()))
