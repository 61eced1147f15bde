"""Converts a safetensors checkpoint to GGUF, once, without torch."""

from worker.llamacpp.convert.cache import ensure_gguf, ensure_projector
from worker.llamacpp.convert.tensors import Quantization

__all__ = ["Quantization", "ensure_gguf", "ensure_projector"]
