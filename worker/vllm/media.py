"""A prompt with media, through the model's own processor."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cluster.errors import RequestError
from cluster.protocol.engine import Capability, GenerateRequest
from cluster.protocol.media import SAMPLE_RATE, Media

_MODALITY_CAPABILITIES = {
    "image": Capability.IMAGE,
    "video": Capability.IMAGE,
    "audio": Capability.AUDIO,
}
# By model type, the seconds of a sound after which its processor drops the rest in silence.
_HEARS_ONLY = {"qwen2_audio": 30, "gemma3n": 30}
# These would enlarge a video's frame or an image of low detail into tiles, for 17 times the tokens.
_TILING = {"idefics3", "smolvlm"}


@dataclass(frozen=True, slots=True)
class _Item:
    modality: str
    key: str
    data: Any


class Processor:
    def __init__(self, llm: Any, fits: bool = True) -> None:
        """Unless the hook for media `fits` this vLLM, it takes text alone."""
        self.capabilities: frozenset[Capability] = frozenset()
        if not fits:
            return
        self._renderer = llm.renderer
        self._config = llm.model_config
        self._type = self._config.hf_config.model_type
        takes_media = self._renderer.mm_processor and not self._config.is_encoder_decoder
        limits = self._renderer.mm_processor.info.allowed_mm_limits if takes_media else {}
        self._modalities = {modality for modality in _MODALITY_CAPABILITIES if limits.get(modality)}
        self.capabilities = frozenset(
            _MODALITY_CAPABILITIES[modality] for modality in self._modalities
        )

    async def render(self, request: GenerateRequest) -> dict[str, Any]:
        """vLLM's input for the request's prompt, with each placeholder expanded."""
        if not request.media:
            from vllm.inputs import tokens_input

            return dict(tokens_input(list(request.prompt), cache_salt=request.cache_salt or None))
        prompt = await asyncio.to_thread(self._gather, request)
        # vLLM's other cache takes for granted that the core gets all that is rendered, which a
        # refused or cancelled request would break. This one spares the processor all the same.
        rendered: dict[str, Any] = await self._renderer.process_for_engine_async(
            prompt, time.time(), skip_mm_cache=True
        )
        return rendered

    def _gather(self, request: GenerateRequest) -> dict[str, Any]:
        ids: list[int] = []
        data, keys = defaultdict(list), defaultdict(list)
        done, has_frames = 0, False
        for placed in request.media:
            span = list(request.prompt[placed.start : placed.end])
            ids += request.prompt[done : placed.start]
            done = placed.end
            for item in self._items(placed.media, span):
                data[item.modality].append(item.data)
                keys[item.modality].append(f"{item.key}:{request.cache_salt}")
                has_frames |= item.modality != placed.media.kind
                if has_frames and item.modality == "image":
                    span = self._renumbered(span, len(data["image"]))
                ids += span
        untiled = self._type in _TILING and all(
            it.media.kind == "video" or it.media.detail == "low" for it in request.media
        )
        return {
            "prompt_token_ids": [*ids, *request.prompt[done:]],
            "multi_modal_data": dict(data),
            "multi_modal_uuids": dict(keys),
            "mm_processor_kwargs": {"do_image_splitting": False} if untiled else None,
            "cache_salt": request.cache_salt,
        }

    def _items(self, media: Media, span: list[int]) -> Iterator[_Item]:
        if media.kind == "audio":
            yield _Item("audio", media.digest, (self._sound(media), SAMPLE_RATE))
        elif media.kind == "video" and self._stands_for_video(span):
            yield _Item("video", media.digest, _clip(media))
        else:
            for index, frame in enumerate(media.frames):
                picture = Image.frombytes("RGB", (frame.width, frame.height), frame.rgb)
                yield _Item("image", f"{media.digest}/{index}", picture)

    def _sound(self, media: Media) -> Any:
        samples = np.frombuffer(media.samples, "<f4").copy()
        seconds = len(samples) / SAMPLE_RATE
        if seconds > (limit := _HEARS_ONLY.get(self._type, seconds)):
            raise RequestError(
                f"This model hears {limit} s of a sound, and one has {seconds:.1f} s. "
                "Send it in parts.",
                "messages",
            )
        return samples

    def _stands_for_video(self, span: list[int]) -> bool:
        """A model may take video while the router's format gave it the placeholder of an image."""
        own = set(self._placeholder("video", 1)) - set(self._placeholder("image", 1))
        return not own.isdisjoint(span)

    def _renumbered(self, span: list[int], number: int) -> list[int]:
        """Where placeholders count the images, the router counted a video as one."""
        numbered = self._placeholder("image", 1) != self._placeholder("image", 2)
        return self._placeholder("image", number) if numbered else span

    def _placeholder(self, modality: str, number: int) -> list[int]:
        from vllm.model_executor.model_loader import get_model_cls

        if modality not in self._modalities:
            return []
        text = get_model_cls(self._config).get_placeholder_str(modality, number) or ""
        return list(self._renderer.get_tokenizer().encode(text, add_special_tokens=False))


def _clip(media: Media) -> tuple[Any, dict[str, Any]]:
    frames = [
        np.frombuffer(frame.rgb, np.uint8).reshape(frame.height, frame.width, 3)
        for frame in media.frames
    ]
    return np.stack(frames), {
        "fps": media.fps,
        "duration": len(frames) / media.fps,
        "total_num_frames": len(frames),
        "frames_indices": list(range(len(frames))),
        "video_backend": "pyav",
        "do_sample_frames": False,  # The router has.
    }
