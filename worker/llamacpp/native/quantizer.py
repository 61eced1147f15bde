"""llama.cpp's own quantizer, which chooses each tensor's type as its `llama-quantize` does."""

import ctypes
from pathlib import Path
from typing import Literal

from llama_cpp import llama_cpp as llama

from cluster.errors import ModelError
from worker.llamacpp.native.log import listening

FourBits = Literal["q4_0", "q4_k_m"]

_FILE_TYPES = {"q4_0": llama.LLAMA_FTYPE_MOSTLY_Q4_0, "q4_k_m": llama.LLAMA_FTYPE_MOSTLY_Q4_K_M}


def quantize(source: Path, target: Path, quantization: FourBits) -> None:
    params = llama.llama_model_quantize_default_params()
    params.ftype = _FILE_TYPES[quantization]
    with listening() as log:
        if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.pointer(params)):
            raise ModelError(f"llama.cpp cannot quantize to {quantization}: {log.reason}.")
