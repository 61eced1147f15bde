"""mtmd's C API, as a projector."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

from cluster.errors import EngineError, ModelError, RequestError
from cluster.models.gguf_header import read_header
from cluster.protocol.engine import Capability
from cluster.protocol.media import SAMPLE_RATE
from worker.llamacpp.core.positions import Span
from worker.llamacpp.multimodal.chunks import AudioChunk, MediaChunk
from worker.llamacpp.native.log import LOG_CALLBACK, listening
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.sampling.sampler import Floats

Pause = Callable[[], None]

_WARM_UP = re.compile(r"warmup with image size = (\d+)")


class Projector:
    """`encode` is for one thread, and `lay_out` for any."""

    def __init__(self, path: Path, model: LlamaModel, threads: int) -> None:
        header = read_header(path)
        # The side of a tile, if it is `split_media` that cuts them.
        self.tile: int | None = None
        self._pause: Pause | None = None
        self._interruption: Exception | None = None
        self._callback = llama.ggml_backend_sched_eval_callback(self._on_node)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.print_timings = False
        params.n_threads = threads
        params.cb_eval = self._callback
        if header.get("clip.projector_type") == "idefics3":
            self.tile = header.get("clip.vision.image_size")
            params.image_max_tokens = 1  # The least that it makes: one tile, then the overview.
        mtmd.mtmd_log_set(LOG_CALLBACK, ctypes.c_void_p())
        with listening() as log:
            pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not pointer:
            raise ModelError(
                f"llama.cpp cannot load the projector {path}: {log.reason}. "
                "Set engine_args.mmproj to this model's own, or to none."
            )
        self._pointer = pointer
        self._width: int = llama.llama_model_n_embd_inp(model.pointer)
        self.buffer_bytes = int(log.allocated_bytes)
        self.size = path.stat().st_size + self.buffer_bytes
        # The side of the image that the buffer was made for. A larger one makes it grow.
        sides = (int(side) for _, line in log for side in _WARM_UP.findall(line))
        self.reserved_side = max(sides, default=0)
        offered = {
            Capability.IMAGE: mtmd.mtmd_support_vision(pointer),
            Capability.AUDIO: mtmd.mtmd_get_audio_sample_rate(pointer) == SAMPLE_RATE,
        }
        self.capabilities = frozenset(modality for modality, has in offered.items() if has)

    def close(self) -> None:
        mtmd.mtmd_free(self._pointer)

    def lay_out(self, chunk: MediaChunk | str, start: int, position: int) -> list[list[int] | Span]:
        """Its ids and its spans, if it began at this index and position. This reads no pixels."""
        parts: list[list[int] | Span] = []
        with self._chunks(chunk, blank=True) as chunks:
            for chunk in chunks:
                parts.append(_ids(chunk) if _is_text(chunk) else self._span(chunk, start, position))
                start += mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                position += mtmd.mtmd_input_chunk_get_n_pos(chunk)
        return parts

    def encode(self, chunk: MediaChunk, pause: Pause) -> list[Floats]:
        """The rows of each span. `pause` is called after each operation, and may raise."""
        self._pause = pause
        try:
            with self._chunks(chunk, blank=False) as chunks:
                return [self._encode(chunk) for chunk in chunks if not _is_text(chunk)]
        finally:
            self._pause = self._interruption = None

    def _encode(self, chunk: mtmd.mtmd_input_chunk_p) -> Floats:
        failed = mtmd.mtmd_encode_chunk(self._pointer, chunk)
        if self._interruption:
            raise self._interruption
        if failed:
            raise EngineError("llama.cpp could not encode the media; the debug log has the reason.")
        rows: Any = mtmd.mtmd_get_output_embd(self._pointer)
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
        return np.ctypeslib.as_array(rows, shape).copy()

    def _on_node(self, _tensor: int, asking: bool, _data: int) -> bool:
        """ggml asks whether to stop after a node, and then, having done so, whether to go on."""
        if asking or self._pause is None:
            return True
        if self._interruption is None:
            try:
                self._pause()
            except Exception as error:  # It cannot pass through C.
                self._interruption = error
        return self._interruption is None

    def _span(self, chunk: mtmd.mtmd_input_chunk_p, start: int, position: int) -> Span:
        length = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        positions = np.arange(position, position + length, dtype=np.int32)[:, None].repeat(4, 1)
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        if image and mtmd.mtmd_decode_use_mrope(self._pointer):
            out: Any = positions.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
            mtmd.mtmd_helper_image_get_decoder_pos(image, llama.llama_pos(position), out)
            positions = np.ascontiguousarray(positions[:, [0, 2, 1, 3]])  # mtmd has x before y.
        following = position + mtmd.mtmd_input_chunk_get_n_pos(chunk)
        causal = not mtmd.mtmd_decode_use_non_causal(self._pointer, chunk)
        return Span(start, positions, following, causal)

    @contextmanager
    def _chunks(self, chunk: MediaChunk | str, *, blank: bool) -> Iterator[list[Any]]:
        with ExitStack() as stack:
            bitmaps = [] if isinstance(chunk, str) else _bitmaps(chunk, blank)
            for bitmap in bitmaps:
                stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            output: Any = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, output)
            markers = mtmd.mtmd_default_marker() * len(bitmaps)
            text = chunk.encode() if isinstance(chunk, str) else markers
            prompt = ctypes.pointer(mtmd.mtmd_input_text(text, len(text), False, True))
            array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
            if mtmd.mtmd_tokenize(self._pointer, output, prompt, array, len(bitmaps)):
                raise RequestError(
                    "The model's projector cannot take media of this size: send another.",
                    "messages",
                )
            indices = range(mtmd.mtmd_input_chunks_size(output))
            chunks = [mtmd.mtmd_input_chunks_get(output, index) for index in indices]
            if self.tile and bitmaps:
                chunks = [chunk for chunk in chunks if chunk and not _is_text(chunk)][-1:]
            yield chunks


def _bitmaps(chunk: MediaChunk, blank: bool) -> list[Any]:
    def pointer(data: bytes | None, kind: Any) -> Any:
        return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(kind))

    if isinstance(chunk, AudioChunk):
        samples = pointer(chunk.samples, ctypes.c_float)
        return [mtmd.mtmd_bitmap_init_from_audio(len(chunk.samples) // 4, samples)]
    bitmaps: list[Any] = []
    for frame in chunk.frames:
        pixels = None if blank else chunk.pixels(frame)
        bitmaps.append(mtmd.mtmd_bitmap_init(*chunk.size, pointer(pixels, ctypes.c_uint8)))
        mtmd.mtmd_bitmap_set_is_video(bitmaps[-1], chunk.moving)
        mtmd.mtmd_bitmap_set_mergeable(bitmaps[-1], chunk.moving)
    return bitmaps


def _is_text(chunk: mtmd.mtmd_input_chunk_p) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)


def _ids(chunk: mtmd.mtmd_input_chunk_p) -> list[int]:
    count = ctypes.c_size_t()
    ids: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return list(ids[: count.value])
