"""Digests of all that decides what a block of the KV cache holds, beside its own prefix."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Any other argument may change the values in a block, so it makes another format.
_HARMLESS = {
    *("model", "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold"),
    *("scheduling_policy", "async_scheduling", "enforce_eager", "compilation_config"),
    *("disable_log_stats", "enable_log_requests", "kv_events_config", "kv_transfer_config"),
    # NIXL converts between sizes. On disk, the size is part of the device.
    *("tensor_parallel_size", "distributed_executor_backend"),
}
_MODEL_FILES = ("*.safetensors", "*.bin", "*.pt", "*.py", "config.json", "*processor_config.json")
_LAYOUT_VARIABLES = ("VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT")


def kv_format(release: str, arguments: Mapping[str, Any]) -> str:
    folder = Path(arguments["model"])
    files = {path.name: _version(path) for glob in _MODEL_FILES for path in folder.glob(glob)}
    settings = {key: value for key, value in arguments.items() if key not in _HARMLESS}
    return digest(release, files, settings)


def disk_format(kv_format: str, device: str, transfers: bool) -> str:
    """A file has a block as it lies in memory, which the attention kernel and NIXL decide."""
    return digest(kv_format, device, transfers, [os.environ.get(it) for it in _LAYOUT_VARIABLES])


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _version(path: Path) -> tuple[int, int | str]:
    """Hashing the weights would take minutes. The Hub's cache has them under their hashes."""
    status, target = path.stat(), path.resolve()
    return status.st_size, target.name if target.parent.name == "blobs" else status.st_mtime_ns
