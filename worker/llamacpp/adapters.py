"""How llama.cpp gets a LoRA adapter: as a GGUF file, on the loop's thread."""

import asyncio
from functools import partial
from pathlib import Path

from cluster.protocol.engine import Adapter, Finish, TokenBatch
from worker.llamacpp.convert.lora import ensure_lora
from worker.llamacpp.core.loop import BackgroundJob
from worker.llamacpp.core.submission import complete
from worker.llamacpp.loading.assembly import Parts
from worker.llamacpp.prefix_cache.kv_format import file_digest


class LoraLoader:
    """A `worker.adapters.Loader` whose handle is the loading's number."""

    def __init__(self, parts: Parts) -> None:
        self.digests: dict[int, str] = {}  # Of each handle's file.
        self._parts = parts

    def prepare(self, adapter: Adapter) -> Path:
        return ensure_lora(adapter, self._parts.model.path)

    async def load(self, number: int, path: Path) -> int:
        def job() -> BackgroundJob:
            self._parts.model.load_adapter(number, path)
            yield TokenBatch((), finish=Finish.STOP)

        digest = await asyncio.to_thread(file_digest, path)
        await complete(self._parts.loop, job())
        self.digests[number] = digest[:32]
        return number

    async def free(self, handle: int) -> None:
        del self.digests[handle]
        self._parts.loop.post(partial(self._parts.context.free_adapter, handle))
