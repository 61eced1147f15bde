"""The llama.cpp engine: the contract's asynchronous face on the loop's thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path

from cluster.config.engines import CacheType, KernelChoice
from cluster.errors import EngineError, UnavailableError
from cluster.protocol.engine import (
    EngineInfo,
    GenerateRequest,
    Load,
    PoolingOutput,
    PoolingRequest,
    TokenBatch,
)
from worker.adapters import Adapters
from worker.checks import check_generation, unsupported
from worker.llamacpp.adapters import LoraLoader
from worker.llamacpp.checks import check_request
from worker.llamacpp.core.loop import BackgroundJob
from worker.llamacpp.core.output import Output
from worker.llamacpp.core.request_state import RequestState
from worker.llamacpp.core.submission import complete, submitted
from worker.llamacpp.kernels.selection import select_kernels
from worker.llamacpp.loading.assembly import assemble
from worker.llamacpp.loading.planning import Mmproj, choose_shape, plan
from worker.llamacpp.multimodal.layout import Layout, fit_context
from worker.llamacpp.sampling.grammar import GrammarMask
from worker.llamacpp.shared_lock import SharedLock

_INSPECTIONS = 2  # At once. Each has a KV cache of its own.


class LlamaCppEngine:
    def __init__(
        self,
        path: Path,
        *,
        context_length: int | None,
        max_sequences: int,
        threads: int,
        kv_tokens: int | None = None,
        kv_cache_type: CacheType = "f16",
        kernels: KernelChoice = "auto",
        step_tokens: int | None = None,
        drafts: bool = True,
        max_adapters: int = 8,
        mmproj: Mmproj | None = None,
    ) -> None:
        """Load the model, which blocks. It needs no event loop."""
        select_kernels(kernels)
        shape = replace(choose_shape(max_sequences, step_tokens, threads), cache_type=kv_cache_type)
        planned = plan(path, mmproj, shape, context_length, kv_tokens)
        self._parts = assemble(planned, drafts)
        self._info = replace(
            self._parts.info, max_sequences=max_sequences, kv_tokens=planned.sizes.kv_tokens
        )
        self._loop = self._parts.loop
        self._adapters = Adapters(LoraLoader(self._parts), max_adapters)
        self._inspecting = asyncio.Semaphore(_INSPECTIONS)
        self._reading = SharedLock(self._parts.reading)
        self._laying_out, self._building_guidance = threading.Lock(), threading.Lock()

    async def info(self) -> EngineInfo:
        return self._info

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[TokenBatch, None]:
        parts = self._parts
        check_generation(request, parts.info, parts.model.vocabulary_size)
        check_request(request)
        if request.media:
            layout = await asyncio.to_thread(self._lay_out, request)
            request = fit_context(request, layout, parts.info.context_length)
        else:
            layout = Layout(list(request.prompt))
        if request.grammar is None:
            output = Output(request, None)
        else:
            output = await asyncio.to_thread(self._constrained, request, request.grammar)
        if output.finish:
            growth = len(layout.tokens) - len(request.prompt)
            yield TokenBatch((), finish=output.finish, media_tokens=growth)
            return
        if layout.missing:
            assert parts.encoder
            await complete(self._loop, parts.encoder.encode(layout, self._loop.pause))
        async with AsyncExitStack() as held:
            adapter = await held.enter_async_context(self._adapters.use(request.adapter)) or 0
            work: RequestState | BackgroundJob
            if request.inspection:
                await held.enter_async_context(self._inspecting)
                work = parts.inspector.run(request, output, adapter)
            else:
                work = RequestState(request, output, adapter, layout)
            async with aclosing(submitted(self._loop, work)) as batches:
                async for batch in batches:
                    yield batch

    async def encode(self, request: PoolingRequest) -> PoolingOutput:
        raise unsupported(request.task)

    def _lay_out(self, request: GenerateRequest) -> Layout:
        assert self._parts.encoder
        with self._laying_out, self._reading:
            self._loop.check_open()
            return self._parts.encoder.lay_out(request)

    def _constrained(self, request: GenerateRequest, grammar: str) -> Output:
        with self._reading:
            self._loop.check_open()
            with self._building_guidance:
                tokenizer = self._parts.guidance()
            return Output(request, GrammarMask(tokenizer, grammar, request.stop_ids))

    def load(self) -> Load:
        scheduler = self._loop.scheduler
        return Load(
            self._loop.steps,
            self._parts.slots.usage,
            self._adapters.preparing,
            waiting=scheduler.waiting,
            preemptions=scheduler.preemptions,
            draft_tokens=scheduler.draft_tokens,
            accepted_draft_tokens=scheduler.accepted_draft_tokens,
        )

    async def check_health(self) -> None:
        try:
            self._loop.check_open()
        except UnavailableError:
            raise EngineError("The llama.cpp engine is closed.") from None

    async def close(self) -> None:
        self._loop.stop()
        self._adapters.close()
        await asyncio.to_thread(self._parts.thread.join)
