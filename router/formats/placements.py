"""Where each family wants media in its prompt, for when its template does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cluster.errors import ConfigError
from cluster.protocol.media import Kind

MEDIA_FIRST = ("video", "image", "audio", "text")
TEXT_FIRST = ("text", "video", "image", "audio")
_IMAGES_TEXT_AUDIO = ("video", "image", "text", "audio")


@dataclass(frozen=True, slots=True)
class Placement:
    order: tuple[str, ...] = MEDIA_FIRST  # Within a turn. Empty keeps the client's.
    # By kind of media. `{}` is the item's number. A video with none takes an image's.
    placeholders: Mapping[str, str] = field(default_factory=lambda: {"image": "<image>"})
    before: str = ""  # What precedes each placeholder.
    after: str = ""  # What follows each placeholder.
    # If set, a user's turn goes to the format as parts, and the format writes the placeholders.
    text_key: str | None = None
    bare: bool = False  # The prompt is one message, with no template.
    # With the client's order: a turn's only text goes after its media all the same.
    text_last: bool = False

    def kind_for(self, kind: Kind) -> Kind:
        return "image" if kind == "video" and kind not in self.placeholders else kind


PLACEMENTS: Mapping[str, Placement] = {
    "parts-text-first": Placement(TEXT_FIRST, text_key="text"),
    "parts-images-first": Placement(text_key="text"),
    "parts-video-first": Placement(("video", "text", "image", "audio"), text_key="text"),
    "typed-content": Placement(_IMAGES_TEXT_AUDIO, text_key="content"),
    "typed-text-first": Placement(TEXT_FIRST, text_key="text"),
    "typed-images-first": Placement(_IMAGES_TEXT_AUDIO, text_key="text"),
    "start-of-image": Placement(TEXT_FIRST, {"image": "<start_of_image>"}),
    "image-token": Placement(),
    "image-token-newline": Placement(after="\n"),
    "image-token-pipes": Placement(placeholders={"image": "<|image|>"}),
    "numbered-tokens": Placement(placeholders={"image": "<|image_{}|>"}),
    "bare": Placement(placeholders={"image": ""}, bare=True),
    "bare-image-token": Placement(bare=True),
    "bare-start-of-image": Placement(TEXT_FIRST, {"image": "<start_of_image>"}, bare=True),
}

# llama.cpp puts its projector's own tokens in the place of a placeholder, so any will do.
FOR_ANY_PROJECTOR = Placement((), {"image": "<__media__>", "audio": "<__media__>"})

_MODEL_TYPES: Mapping[str, tuple[str, ...]] = {
    "parts-text-first": (
        *("idefics2", "aya_vision", "kimi_vl", "llama4", "llava", "llava_next", "mllama"),
    ),
    "parts-video-first": ("qwen2_vl",),
    "parts-images-first": ("idefics3", "qwen2_5_vl", "mistral3", "smolvlm"),
    "typed-content": ("internvl_chat", "pixtral"),
    "typed-text-first": ("gemma3n",),
    "start-of-image": ("gemma3",),
    "image-token": ("multi_modality",),
    "image-token-newline": ("llava-qwen2", "bunny-llama", "deepseek_vl_v2"),
    "numbered-tokens": ("phi3_v",),
    "bare": ("florence2", "molmo"),
    "bare-image-token": ("paligemma",),
}
BY_MODEL_TYPE = {kind: name for name, kinds in _MODEL_TYPES.items() for kind in kinds}

ONE_IMAGE = {"llava_next", "llava-qwen2", "bunny-llama", "paligemma", "multi_modality", "mllama"}

_QWEN = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
# What stands for a part that the template cannot write, where it is not `<image>`.
_PLACEHOLDERS: Mapping[str, Mapping[str, str]] = {
    "gemma3n": {"image": "<image_soft_token>", "audio": "<audio_soft_token>"},
    "kimi_vl": {"image": "<|media_start|>image<|media_content|><|media_pad|><|media_end|>"},
    "llama4": {"image": "<|image|>"},
    "mistral3": {"image": "[IMG]"},
    "mllama": {"image": "<|image|>"},
    "pixtral": {"image": "[IMG]"},
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
}


def placement_named(name: str) -> Placement:
    if name not in PLACEMENTS:
        raise ConfigError(
            f"media_placement {name!r} is unknown. Use auto, or one of {', '.join(PLACEMENTS)}."
        )
    return PLACEMENTS[name]


def in_text(placement: Placement, model_type: str) -> Placement:
    """For a format that takes no parts: the same order, with the placeholders in the text."""
    if placement.text_key is None:
        return placement
    placeholders = _PLACEHOLDERS.get(model_type, placement.placeholders)
    return replace(placement, placeholders=placeholders, text_key=None)
