"""vLLM's `AsyncLLM` behind the contract. This module can be imported without vLLM."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from cluster.errors import EngineError, ModelError, RequestError, TokenyardError, UnavailableError
from cluster.models.files import ModelFiles
from cluster.protocol.engine import (
    Capability,
    EngineInfo,
    EngineRequest,
    GenerateRequest,
    Load,
    ModelTask,
    PoolingOutput,
    PoolingRequest,
    TokenBatch,
)
from cluster.protocol.inspection_limits import check_inspection
from cluster.protocol.vocabulary import fingerprint
from worker.adapters import SHUT_DOWN, Adapters
from worker.checks import check_generation, check_pooling
from worker.lora_capacity import LoraCapacity
from worker.vllm import capabilities
from worker.vllm.adapters import LoraLoader
from worker.vllm.borrowed import Hook
from worker.vllm.launch import Launched, launch, one_line
from worker.vllm.logits_capture import LogitsCapture, can_capture, wants_capture
from worker.vllm.media import Processor
from worker.vllm.sequence import ModelLimits, VllmSequence, check_request, fitted
from worker.vllm.settings import engine_arguments, lora_arguments, prepare_environment


class VllmEngine:
    def __init__(
        self, launched: Launched, scratch: TemporaryDirectory[str], adapter_slots: int
    ) -> None:
        self._llm = llm = launched.llm
        self._stat_logger = launched.stat_logger
        self._scratch = scratch
        self._serials = itertools.count()
        self._outputs = 0
        self._running: dict[str, str] = {}  # By vLLM's name for a sequence, its request's id.
        self._closed = False
        self._embeds = llm.model_config.runner_type == "pooling"
        self._processor = Processor(llm, Hook.MEDIA in launched.hooks)
        self._adapters = Adapters(LoraLoader(llm, self._has_stopped), adapter_slots)
        config, tokenizer = llm.vllm_config, llm.get_tokenizer()
        offered = capabilities.expected(launched.hooks, can_capture(config), adapter_slots > 0)
        self._model = ModelLimits(
            context_length=llm.model_config.max_model_len,
            vocabulary_size=llm.model_config.get_vocab_size(),
            eos=tokenizer.eos_token_id or 0,
        )
        self._info = EngineInfo(
            engine="vllm",
            context_length=self._model.context_length,
            vocabulary=fingerprint({id_: token for token, id_ in tokenizer.get_vocab().items()}),
            capabilities=frozenset(() if self._embeds else offered | self._processor.capabilities),
            max_sequences=config.scheduler_config.max_num_seqs,
            # Of no use without the statistics that say how much of it is free.
            kv_tokens=(self._stat_logger.works and config.cache_config.kv_cache_size_tokens) or 0,
            quantization=llm.model_config.quantization or _short_name(llm.model_config.dtype),
            tasks=frozenset({ModelTask.EMBED if self._embeds else ModelTask.GENERATE}),
        )

    @classmethod
    async def start(
        cls,
        files: ModelFiles,
        *,
        context_length: int | None,
        max_sequences: int | None,
        gpus: int,
        trust_remote_code: bool,
        engine_args: Mapping[str, Any],
        max_adapters: int = 0,
        lora: LoraCapacity | None = None,
    ) -> Self:
        """Load the model on the `gpus` devices that this process sees. 0 is for the CPU build."""
        if files.is_gguf:
            raise ModelError(
                f"{files.source} is a GGUF file. Use the llamacpp engine, or a safetensors repo."
            )
        arguments = engine_arguments(
            files.path,
            context_length=context_length,
            max_sequences=max_sequences,
            gpus=gpus,
            trust_remote_code=trust_remote_code,
            engine_args=engine_args,
        )
        lora = lora or LoraCapacity()
        slots = lora.slots(max_adapters)
        defaults = lora_arguments(files.path, lora, slots, gpus, engine_args)
        prepare_environment(gpus)
        scratch = TemporaryDirectory(prefix="tokenyard-vllm-")
        try:
            launched = await asyncio.to_thread(launch, arguments, defaults, Path(scratch.name))
        except TokenyardError:
            scratch.cleanup()
            raise
        engine = cls(launched, scratch, slots)
        try:
            await engine._run_trials()
        except UnavailableError as error:
            await engine.close()
            log = "See the replica's log."
            raise ModelError(f"vLLM started, and stopped on its first request. {log}") from error
        return engine

    async def _run_trials(self) -> None:
        # Cached from here on, so no request waits for it where `close` could not abort it.
        await self._llm.get_supported_tasks()
        if self._embeds:
            return
        doubtful = set()
        if self._llm.vllm_config.speculative_config:
            doubtful |= {Capability.MIN_P, Capability.LOGIT_BIAS}
        if Capability.ADAPTERS in self._info.capabilities:
            doubtful.add(Capability.PROMPT_LOGPROBS)  # Newer releases refuse them with a LoRA head.
        lost = await capabilities.failing_hooks(self) | await capabilities.refused(self, doubtful)
        self._info = replace(self._info, capabilities=self._info.capabilities - lost)

    @property
    def cache(self) -> None:
        return None

    async def info(self) -> EngineInfo:
        return self._info

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[TokenBatch, None]:
        if self._closed:
            raise UnavailableError(SHUT_DOWN)
        request = capabilities.within(request, self._info.capabilities)
        check_generation(request, self._info, self._model.vocabulary_size)
        check_request(request)
        if request.inspection:
            check_inspection(request, self._info, self._model.vocabulary_size)
        with self._translated():
            prompt = await self._processor.render(request)
        media_tokens = len(prompt["prompt_token_ids"]) - len(request.prompt)
        request = fitted(request, prompt["prompt_token_ids"], self._model)
        captured = Capability.LOGITS in self._info.capabilities and wants_capture(request)
        sequence = VllmSequence(request, self._model, media_tokens, captured)
        if captured:
            capture = LogitsCapture(request, Path(self._scratch.name))
            batches = capture.follow(self._run(request, sequence, prompt, capture.name))
        else:
            batches = self._run(request, sequence, prompt, self._name(request))
        async with aclosing(batches):
            async for batch in batches:
                yield batch

    async def _run(
        self, request: GenerateRequest, sequence: VllmSequence, prompt: dict[str, Any], name: str
    ) -> AsyncGenerator[TokenBatch, None]:
        prompt = prompt | {"prompt_token_ids": sequence.prompt}
        with self._translated():
            async with self._adapters.use(request.adapter) as lora:
                with self._abortable(name, request):
                    parameters = _parameters(sequence)
                    # vLLM merges the deltas that wait for a reader, and aborts when it is closed.
                    outputs = self._llm.generate(prompt, parameters, name, lora_request=lora)
                    async with aclosing(outputs):
                        async for output in outputs:
                            self._outputs += 1
                            if batch := sequence.read(output):
                                yield batch
        if sequence.aborted:
            raise UnavailableError("The replica shut down before the answer was complete.")

    async def interrupt(self, request_id: str) -> None:
        if not self._embeds and not self._has_stopped():
            await self._llm.abort(
                [name for name, id_ in self._running.items() if id_ == request_id]
            )

    async def encode(self, request: PoolingRequest) -> PoolingOutput:
        check_pooling(request, self._info, self._model.vocabulary_size)
        tasks = [asyncio.create_task(self._vector(request, ids)) for ids in request.inputs]
        try:
            return PoolingOutput(tuple(await asyncio.gather(*tasks)))
        finally:
            for task in tasks:
                task.cancel()  # On which vLLM aborts.
            await asyncio.wait(tasks)

    async def _vector(self, request: PoolingRequest, ids: tuple[int, ...]) -> bytes:
        from vllm.inputs import tokens_input
        from vllm.pooling_params import PoolingParams

        prompt = tokens_input(list(ids), cache_salt=request.cache_salt or None)
        name = self._name(request)
        with self._translated(), self._abortable(name, request):
            outputs = self._llm.encode(prompt, PoolingParams(task="embed"), name)
            *_, last = [output.outputs.data async for output in outputs]
            self._outputs += 1
            if not last.numel():
                raise RuntimeError("it was aborted")
            return bytes(last.float().numpy().astype("<f4").tobytes())

    def _name(self, request: EngineRequest) -> str:
        """The number comes first, so that no id can pass for the name of a capture."""
        return f"{next(self._serials)}-{request.id}"

    @contextmanager
    def _abortable(self, name: str, request: EngineRequest) -> Iterator[None]:
        """Let `close` abort the work, or refuse it if that has been called meanwhile."""
        if self._closed:
            raise UnavailableError(SHUT_DOWN)
        self._running[name] = request.id
        try:
            yield
        finally:
            del self._running[name]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """vLLM's errors leave as the contract's."""
        try:
            yield
        except TokenyardError:
            raise
        except Exception as error:
            raise self._translate(error) from error

    def load(self) -> Load:
        load = self._stat_logger.load
        # Without statistics, outputs are the only sign that the engine has not hung.
        progress = load.progress if self._stat_logger.works else load.progress + self._outputs
        return replace(load, progress=progress, preparing=self._adapters.preparing)

    def _has_stopped(self) -> bool:
        return self._closed or bool(self._llm.errored)

    async def check_health(self) -> None:
        if self._has_stopped():
            raise EngineError("vLLM's engine has stopped. See the replica's log.")

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._adapters.close()
        await self._llm.abort(list(self._running))
        await asyncio.to_thread(self._llm.shutdown)
        self._scratch.cleanup()

    def _translate(self, error: Exception) -> TokenyardError:
        from vllm.exceptions import VLLMValidationError

        if self._has_stopped():
            return UnavailableError("vLLM's engine stopped before the answer was complete.")
        # Older releases of vLLM refuse a request with a plain ValueError.
        if isinstance(error, VLLMValidationError | ValueError):
            return RequestError(one_line(error), getattr(error, "parameter", None))
        return EngineError(f"vLLM failed on this request: {one_line(error.__cause__ or error)}")


def _parameters(sequence: VllmSequence) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    rules = sequence.rules()
    return SamplingParams(
        **sequence.sampling(),
        structured_outputs=StructuredOutputsParams(grammar=rules.pack()) if rules else None,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _short_name(dtype: object) -> str:
    """A torch type as GGUF names it: torch.bfloat16 is bf16."""
    return str(dtype).removeprefix("torch.").replace("float", "f")
