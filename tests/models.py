"""The small real model that tests share. It is downloaded and converted once for each machine."""

from functools import cache

from cluster.model_files import ModelFiles, fetch
from tests.conftest import SMALL_MODEL
from worker.llamacpp.convert import ensure_gguf


@cache
def small_folder():
    return fetch(SMALL_MODEL, None, weights=True).path


@cache
def small_gguf(quantization="q8_0"):
    return ensure_gguf(ModelFiles(SMALL_MODEL, small_folder()), quantization)
