"""From an adapter's `source` to its files on this machine."""

from pathlib import Path

from cluster.contract import Adapter
from cluster.model_files import Progress, fetch, fetch_named, silent

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def fetch_adapter(adapter: Adapter, progress: Progress = silent) -> Path:
    """A GGUF file, or a folder in PEFT's layout. It blocks while it downloads."""
    if adapter.is_gguf:
        return fetch(adapter.source, adapter.revision, weights=True, progress=progress).path
    remedy = "name a LoRA adapter that PEFT saved as safetensors, or a GGUF file"
    config, _ = fetch_named(adapter.source, adapter.revision, [CONFIG, WEIGHTS], remedy, progress)
    return config.parent
