"""vLLM's `AsyncLLM` behind the contract. This module can be imported without vLLM."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from cluster.contract import Capability, EngineInfo, Finish, Load, Request, TokenBatch
from cluster.errors import EngineError, ModelError, RequestError, TokenyardError, UnavailableError
from cluster.model_files import ModelFiles
from cluster.vocabulary import fingerprint
from worker.embedding import ONLY_GENERATES, check_embedding
from worker.vllm.launch import launch, one_line
from worker.vllm.sequence import Model, Sequence
from worker.vllm.settings import engine_arguments

_CAPABILITIES = frozenset({Capability.PROMPT_LOGPROBS, Capability.EXACT_RESUME})


class VllmEngine:
    def __init__(
        self, llm: Any, gauge: Callable[[], Load], scratch: TemporaryDirectory[str]
    ) -> None:
        self._llm = llm
        self._gauge = gauge
        self._scratch = scratch
        self._serials = itertools.count()
        self._running: set[str] = set()
        self._closed = False
        self._embeds = llm.model_config.runner_type == "pooling"
        tokenizer = llm.get_tokenizer()
        self._model = Model(
            context_length=llm.model_config.max_model_len,
            vocabulary_size=llm.model_config.get_vocab_size(),
            eos=tokenizer.eos_token_id or 0,
        )
        self._info = EngineInfo(
            engine="vllm",
            context_length=self._model.context_length,
            vocabulary=fingerprint({id_: token for token, id_ in tokenizer.get_vocab().items()}),
            capabilities=frozenset() if self._embeds else _CAPABILITIES,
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
        scratch = TemporaryDirectory(prefix="tokenyard-vllm-")
        try:
            llm, gauge = await asyncio.to_thread(launch, arguments, Path(scratch.name))
        except TokenyardError:
            scratch.cleanup()
            raise
        # Cached from here on, so no request waits for it where `close` could not abort it.
        await llm.get_supported_tasks()
        return cls(llm, gauge, scratch)

    async def info(self) -> EngineInfo:
        return self._info

    async def generate(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        if self._closed:
            raise UnavailableError("The replica has shut down.")
        if self._embeds:
            yield await self._embed(request)
            return
        if request.embed:
            raise RequestError(ONLY_GENERATES, "model")
        sequence = Sequence(request, self._model)
        with self._named(request) as name:
            # vLLM merges the deltas that wait for a reader, and aborts when its generator closes.
            async with aclosing(self._submit(sequence, name)) as outputs:
                async for output in outputs:
                    if batch := sequence.read(output):
                        yield batch

    async def _embed(self, request: Request) -> TokenBatch:
        check_embedding(request, self._model.vocabulary_size, self._model.context_length)
        tasks = [asyncio.create_task(self._vector(request, ids)) for ids in request.inputs]
        try:
            return TokenBatch((), finish=Finish.STOP, vectors=tuple(await asyncio.gather(*tasks)))
        finally:
            for task in tasks:
                task.cancel()  # On which vLLM aborts.
            await asyncio.wait(tasks)

    async def _vector(self, request: Request, ids: tuple[int, ...]) -> bytes:
        from vllm.inputs import tokens_input
        from vllm.pooling_params import PoolingParams

        prompt = tokens_input(list(ids), cache_salt=request.cache_salt or None)
        with self._named(request) as name:
            outputs = self._llm.encode(prompt, PoolingParams(task="embed"), name)
            *_, last = [output.outputs.data async for output in outputs]
            if not last.numel():
                raise RuntimeError("it was aborted")
            return bytes(last.float().numpy().astype("<f4").tobytes())

    @contextmanager
    def _named(self, request: Request) -> Iterator[str]:
        """A name by which `close` can abort the work. vLLM's errors leave as the contract's."""
        name = f"{request.id}-{next(self._serials)}"
        self._running.add(name)
        try:
            yield name
        except TokenyardError:
            raise
        except Exception as error:
            raise self._translate(error) from error
        finally:
            self._running.discard(name)

    def load(self) -> Load:
        return self._gauge()

    async def check_health(self) -> None:
        if self._closed or self._llm.errored:
            raise EngineError("vLLM's engine has stopped. See the replica's log.")

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        await self._llm.abort(list(self._running))
        await asyncio.to_thread(self._llm.shutdown)
        self._scratch.cleanup()

    def _submit(self, sequence: Sequence, name: str) -> AsyncGenerator[Any, None]:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        rules = sequence.rules()
        parameters = SamplingParams(
            **sequence.sampling(),
            structured_outputs=StructuredOutputsParams(grammar=rules.pack()) if rules else None,
            output_kind=RequestOutputKind.DELTA,
            skip_clone=True,
        )
        prompt = tokens_input(sequence.prompt, cache_salt=sequence.cache_salt)
        outputs: AsyncGenerator[Any, None] = self._llm.generate(prompt, parameters, name)
        return outputs

    def _translate(self, error: Exception) -> TokenyardError:
        from vllm.exceptions import VLLMValidationError

        if self._closed or self._llm.errored:
            return UnavailableError("vLLM's engine stopped before the answer was complete.")
        # Older releases of vLLM refuse a request with a plain ValueError.
        if isinstance(error, VLLMValidationError | ValueError):
            return RequestError(one_line(error), getattr(error, "parameter", None))
        return EngineError(f"vLLM failed on this request: {one_line(error.__cause__ or error)}")
