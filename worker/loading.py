"""From a pool's settings to a running engine."""

import asyncio
from dataclasses import dataclass
from typing import Any

from cluster.config.schema import LlamaCppArgs, ModelConfig, PoolConfig
from cluster.errors import ConfigError
from cluster.models.files import ModelFiles, Progress, fetch, fetch_projector, silent
from cluster.models.gguf_header import read_header
from cluster.models.pooling import embedder_of_gguf
from cluster.protocol.engine import Engine
from worker.supervision import CoalescePolicy
from worker.vllm.lora_capacity import LoraCapacity

DEFAULT_SEQUENCES = {"llamacpp": 16, "vllm": None}  # vLLM chooses by the GPU.
_MOST_VLLM_CHOOSES = 1024  # On a GPU with 70 GiB or more.


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """All that a replica is built from. A pool restarts when this changes, and only then."""

    pool: str
    weights_id: str
    engine: str
    source: str
    revision: str | None
    trust_remote_code: bool
    context_length: int | None
    max_sequences: int | None
    threads: int
    gpus: int
    accelerator: str | None
    engine_args: dict[str, Any]
    max_adapters: int = 0
    lora: LoraCapacity | None = None  # For vLLM, settled when the configuration is applied.

    @classmethod
    def of(cls, model: ModelConfig, pool: PoolConfig) -> "ReplicaSpec":
        if pool.engine == "auto":
            raise ConfigError(f"A pool of {model.name} has no engine yet: resolve it first.")
        return cls(
            pool=pool.label,
            weights_id=model.weights_id,
            engine=pool.engine,
            source=pool.source or model.source,
            revision=pool.revision if pool.source else model.revision,
            trust_remote_code=model.trust_remote_code,
            context_length=model.context_length,
            max_sequences=pool.max_sequences or DEFAULT_SEQUENCES[pool.engine],
            threads=pool.threads or 1,
            gpus=int(pool.engine == "vllm") if pool.gpus is None else pool.gpus,
            accelerator=pool.accelerator,
            engine_args=dict(sorted(pool.engine_args.items())),
            max_adapters=0
            if pool.engine == "vllm" and model.adapters is None
            else pool.max_adapters,
        )

    @property
    def sequence_limit(self) -> int:
        """The most that a replica may run at once. Its `EngineInfo` has the real number."""
        return self.max_sequences or _MOST_VLLM_CHOOSES

    @property
    def coalescing(self) -> CoalescePolicy:
        """On a CPU, messages are paid for with the cores that compute the tokens."""
        return (
            CoalescePolicy(4000)
            if self.engine == "vllm"
            else CoalescePolicy(50 * self.threads, 0.04)
        )

    def describe(self) -> str:
        if self.engine == "vllm":
            return f"vLLM with {self.gpus} GPU(s)"
        return f"llama.cpp with {self.threads} thread(s)"


def prepare_files(spec: ReplicaSpec, progress: Progress = silent) -> ModelFiles:
    """Download the weights, and convert them if the engine needs it. Both are cached."""
    files = fetch(spec.source, spec.revision, weights=True, progress=progress)
    if spec.engine == "vllm":
        return files
    from worker.llamacpp.convert import ensure_gguf, ensure_projector

    args = LlamaCppArgs.model_validate(spec.engine_args)
    path, projector = ensure_gguf(files, args.quantization, progress), None
    if args.mmproj != "none":
        projector = fetch_projector(files, spec.revision, args.mmproj, progress)
        projector = projector or ensure_projector(files, args.quantization, progress)
    return ModelFiles(files.source, path, projector)


async def load_engine(spec: ReplicaSpec) -> Engine:
    files = await asyncio.to_thread(prepare_files, spec)
    if spec.engine == "llamacpp":
        return await asyncio.to_thread(_load_llamacpp, spec, files)
    from worker.vllm.engine import VllmEngine

    return await VllmEngine.start(
        files,
        context_length=spec.context_length,
        max_sequences=spec.max_sequences,
        gpus=spec.gpus,
        trust_remote_code=spec.trust_remote_code,
        engine_args=spec.engine_args,
        max_adapters=spec.max_adapters,
        lora=spec.lora,
    )


def _load_llamacpp(spec: ReplicaSpec, files: ModelFiles) -> Engine:
    from worker.llamacpp.embedding import LlamaCppEmbeddingEngine
    from worker.llamacpp.engine import LlamaCppEngine
    from worker.llamacpp.loading.planning import Mmproj

    args, path = LlamaCppArgs.model_validate(spec.engine_args), files.path
    if embedder := embedder_of_gguf(read_header(path)):
        return LlamaCppEmbeddingEngine(
            path,
            embedder,
            context_length=spec.context_length,
            max_sequences=spec.sequence_limit,
            threads=spec.threads,
            step_tokens=args.step_tokens,
        )
    return LlamaCppEngine(
        path,
        context_length=spec.context_length,
        max_sequences=spec.sequence_limit,
        threads=spec.threads,
        kv_tokens=args.kv_tokens,
        step_tokens=args.step_tokens,
        drafts=args.drafts,
        mmproj=Mmproj(files.projector, args.max_image_side) if files.projector else None,
        max_adapters=spec.max_adapters,
    )
