"""The llama.cpp engine: the contract's asynchronous face on the loop's thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, closing
from functools import cache, partial
from pathlib import Path

from cluster.capability import refusal
from cluster.contract import Adapter, Capability, EngineInfo, Finish, Load, Request, TokenBatch
from cluster.errors import ConfigError, EngineError, ModelError, RequestError, UnavailableError
from cluster.vocabulary import fingerprint
from worker.embedding import ONLY_GENERATES
from worker.llamacpp.adapters import Adapters
from worker.llamacpp.checks import check_request
from worker.llamacpp.convert.lora import ensure_lora
from worker.llamacpp.generation import Generation
from worker.llamacpp.grammar import GrammarMask
from worker.llamacpp.inspection import Inspector
from worker.llamacpp.loop import Errand, Loop
from worker.llamacpp.native.context import Context
from worker.llamacpp.native.model import Model
from worker.llamacpp.native.projector import Projector
from worker.llamacpp.native.shape import MAX_SLOTS, Shape
from worker.llamacpp.native.threads import MAX_THREADS
from worker.llamacpp.output import Output
from worker.llamacpp.planning import Mmproj, plan
from worker.llamacpp.scheduler import Scheduler
from worker.llamacpp.sizing import Sizes
from worker.llamacpp.slots import Slots
from worker.llamacpp.vision.layout import Layout, fit_context
from worker.llamacpp.vision.senses import Senses
from worker.stream import Stream

_CAPABILITIES = frozenset(
    {
        Capability.PROMPT_LOGPROBS,
        Capability.EXACT_RESUME,
        Capability.ADAPTERS,
        Capability.GGUF_ADAPTERS,
        Capability.TYPICAL_P,
        Capability.TFS_Z,
        Capability.MIROSTAT,
        Capability.WATERMARK,
        Capability.CONFIDENCE,
    }
)
MAX_STEP_TOKENS = 4096
_INSPECTIONS = 2  # At once. Each has a KV cache of its own.
_MAX_CELLS = 2**31 - 1


class LlamaCppEngine:
    def __init__(
        self,
        path: Path,
        *,
        context_length: int | None,
        max_sequences: int,
        threads: int,
        kv_tokens: int | None = None,
        step_tokens: int | None = None,
        drafts: bool = True,
        max_adapters: int = 8,
        mmproj: Mmproj | None = None,
    ) -> None:
        """Load the model, which blocks. It needs no event loop."""
        check_range("max_sequences", max_sequences, 1, MAX_SLOTS)
        check_range("threads", threads, 1, MAX_THREADS)
        check_range("step_tokens", step_tokens, max_sequences, MAX_STEP_TOKENS)
        check_range("context_length", context_length, 2, _MAX_CELLS)
        check_range("kv_tokens", kv_tokens, 2, _MAX_CELLS)
        shape = Shape(max_sequences, step_tokens or max(128, 2 * max_sequences), threads)
        shape, sizes = plan(path, mmproj, shape, context_length, kv_tokens)
        # Compiling a grammar or laying out media reads the model, so it must not be freed.
        self._compiling = threading.Lock()
        self._drafts = drafts
        self._mmproj = mmproj
        self._inspecting = asyncio.Semaphore(_INSPECTIONS)
        self._adapters = Adapters(
            max_adapters,
            partial(ensure_lora, model=path),
            self._load_adapter,
            lambda handle: self._loop.post(partial(self._context.free_adapter, handle)),
        )
        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._live, args=(path, shape, sizes, loaded), name="llamacpp", daemon=True
        )
        self._thread.start()
        loaded.result()

    def _live(self, path: Path, shape: Shape, sizes: Sizes, loaded: Future[None]) -> None:
        # Loading happens here too. OpenMP keeps a team for every thread that has computed, and
        # once its threads outnumber the cores they sleep at each barrier instead of spinning.
        resources = ExitStack()
        try:
            self._load(resources, path, shape, sizes)
        except Exception as error:
            resources.close()
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        self._loop.run()
        with self._compiling:
            resources.close()

    def _load(self, resources: ExitStack, path: Path, shape: Shape, sizes: Sizes) -> None:
        model = resources.enter_context(closing(Model(path)))
        context = resources.enter_context(closing(Context(model, shape, sizes.kv_tokens)))
        slots = self._slots = Slots(context, context.slots, sizes.kv_tokens)
        drafts = self._drafts and context.takes_drafts
        self._loop = Loop(context, Scheduler(slots, shape.max_sequences, shape.step_tokens, drafts))
        self._model, self._context = model, context
        self._guidance = cache(model.guidance)
        self._vocabulary_size = model.vocabulary_size
        vocabulary = fingerprint(model.spellings())
        inspector = self._inspector = Inspector(model, shape.threads)
        capabilities = _CAPABILITIES | inspector.capabilities
        if mmproj := self._mmproj:
            projector = Projector(mmproj.path, model, shape.threads)
            resources.callback(projector.close)
            self._senses = Senses(projector, mmproj.max_image_side, shape.span_tokens)
            capabilities |= projector.capabilities
        self._info = EngineInfo(
            "llamacpp",
            sizes.context_length,
            vocabulary,
            capabilities,
            inspector.layers,
            inspector.heads,
            inspector.width,
            inspector.block_values,
        )

    async def info(self) -> EngineInfo:
        return self._info

    async def generate(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        if request.embed:
            raise RequestError(ONLY_GENERATES, "model")
        if lacking := request.needs - self._info.capabilities:
            raise refusal(lacking)
        check_request(request, self._vocabulary_size, self._info.context_length)
        if request.media:
            layout = await asyncio.to_thread(self._lay_out, request)
            request = fit_context(request, layout, self._info.context_length)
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
            await self._finish(self._senses.encode(layout, self._loop.pause))
        async with AsyncExitStack() as held:
            adapter = 0
            if request.adapter:
                adapter = await held.enter_async_context(self._lease(request.adapter))
            work: Generation | Errand
            if request.inspection:
                await held.enter_async_context(self._inspecting)
                work = self._inspector.run(request, output, adapter)
            else:
                work = Generation(request, output, adapter, layout)
            async for batch in await held.enter_async_context(aclosing(self._run(work))):
                yield batch

    async def _run(self, work: Generation | Errand) -> AsyncGenerator[TokenBatch, None]:
        stream = Stream()
        self._loop.submit(work, stream)
        try:
            while True:
                batch = await stream.read()
                yield batch
                if batch.finish:
                    return
        finally:
            self._loop.cancel(work)

    async def _finish(self, errand: Errand) -> None:
        async for _ in self._run(errand):
            pass

    def _lay_out(self, request: Request) -> Layout:
        with self._compiling:
            self._loop.check_open()
            return self._senses.lay_out(request)

    def _constrained(self, request: Request, grammar: str) -> Output:
        with self._compiling:
            self._loop.check_open()
            return Output(request, GrammarMask(self._guidance(), grammar, request.stop_ids))

    @asynccontextmanager
    async def _lease(self, adapter: Adapter) -> AsyncIterator[int]:
        try:
            async with self._adapters.lease(adapter) as handle:
                yield handle
        except (ModelError, OSError) as error:
            raise EngineError(f"The adapter {adapter.source} did not load: {error}.") from None

    async def _load_adapter(self, handle: int, path: Path) -> None:
        def errand() -> Errand:
            self._model.load_adapter(handle, path)
            yield TokenBatch((), finish=Finish.STOP)

        await self._finish(errand())

    def load(self) -> Load:
        return Load(self._loop.steps, self._slots.usage, self._adapters.preparing)

    async def check_health(self) -> None:
        try:
            self._loop.check_open()
        except UnavailableError:
            raise EngineError("The llama.cpp engine is closed.") from None

    async def close(self) -> None:
        self._loop.stop()
        await asyncio.to_thread(self._thread.join)


def check_range(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise ConfigError(f"{name} is {value}: with llama.cpp it must be from {low} to {high}.")
