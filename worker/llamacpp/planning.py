"""Sizes an engine's context to its model, its projector and the memory, before it is loaded."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from worker.llamacpp.native.shape import Shape, measure
from worker.llamacpp.sizing import Sizes, available_memory, choose_sizes
from worker.llamacpp.vision.senses import measure_projector

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Mmproj:
    path: Path
    max_image_side: int


def plan(
    path: Path,
    mmproj: Mmproj | None,
    shape: Shape,
    context_length: int | None,
    kv_tokens: int | None,
) -> tuple[Shape, Sizes]:
    extra = 0
    if mmproj:
        extra, span_tokens = measure_projector(path, mmproj.path, mmproj.max_image_side)
        shape = replace(shape, span_tokens=span_tokens)
    footprint = measure(path, shape)
    footprint = replace(footprint, buffers=footprint.buffers + extra)
    sizes = choose_sizes(
        footprint,
        available_memory(),
        context_length=context_length,
        kv_tokens=kv_tokens,
        max_sequences=shape.max_sequences,
    )
    if context_length is None and sizes.context_length < footprint.trained_length:
        logger.warning(
            "The context is %d tokens instead of the model's %d, to fit %s: "
            "set context_length to choose another.",
            sizes.context_length,
            footprint.trained_length,
            "kv_tokens" if kv_tokens else "the available memory",
        )
    megabytes = sizes.kv_tokens * footprint.per_token / 2**20
    logger.info("The KV cache holds %d tokens in %.0f MiB.", sizes.kv_tokens, megabytes)
    return shape, sizes
