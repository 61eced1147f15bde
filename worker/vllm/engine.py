"""vLLM's `AsyncLLM` behind the contract. This module can be imported without vLLM."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from cluster.contract import Capability, EngineInfo, Load, Request, TokenBatch
from cluster.errors import EngineError, ModelError, RequestError, TokenyardError, UnavailableError
from cluster.model_files import ModelFiles
from cluster.vocabulary import fingerprint
from worker.vllm.launch import launch, one_line
from worker.vllm.sequence import Model, Sequence
from worker.vllm.settings import engine_arguments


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
            capabilities=frozenset({Capability.PROMPT_LOGPROBS, Capability.EXACT_RESUME}),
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
        sequence = Sequence(request, self._model)
        name = f"{request.id}-{next(self._serials)}"
        self._running.add(name)
        try:
            # vLLM merges the deltas that wait for a reader, and aborts when its generator closes.
            async with aclosing(self._submit(sequence, name)) as outputs:
                async for output in outputs:
                    if batch := sequence.read(output):
                        yield batch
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
