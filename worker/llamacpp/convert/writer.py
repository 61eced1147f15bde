"""Writes one checkpoint as one GGUF file."""

from contextlib import closing
from pathlib import Path

import gguf

from cluster.checkpoint import Checkpoint
from cluster.errors import ModelError
from cluster.model_files import ModelFiles, Progress, weight_files
from worker.llamacpp.convert.architecture import Architecture, UnsupportedError
from worker.llamacpp.convert.rope import add_rope
from worker.llamacpp.convert.tensors import FILE_TYPES, Quantization, Tensor, plan_tensors
from worker.llamacpp.convert.vocabulary import add_text_side


def write_gguf(
    files: ModelFiles, quantization: Quantization, target: Path, progress: Progress
) -> None:
    try:
        writer, tensors = _plan(files, quantization, progress)
    except UnsupportedError as error:
        raise ModelError(
            f"Cannot convert {files.source} for llama.cpp, as {error}: "
            "serve a GGUF of it, as in 'owner/name-GGUF:*Q8_0.gguf', or use the vllm engine"
        ) from error
    with closing(writer):
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.encode())


def _plan(
    files: ModelFiles, quantization: Quantization, progress: Progress
) -> tuple[gguf.GGUFWriter, list[Tensor]]:
    """The whole header, so that a refusal comes before any weight is read."""
    checkpoint = Checkpoint.read(files.path)
    model = Architecture.from_config(checkpoint.config)
    writer = gguf.GGUFWriter(None, model.name)
    writer.add_file_type(FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.describe(writer)
    tensors = add_rope(writer, checkpoint.config, model)
    tensors += plan_tensors(weight_files(files.path), model, quantization)
    add_text_side(writer, checkpoint, model.vocabulary, progress)
    for tensor in tensors:
        tensor.describe(writer)
    return writer, tensors
