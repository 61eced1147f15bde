"""Random one-layer projectors for the tiny models, one for each way that media reaches a model."""

import gguf
import numpy as np

from tests.worker.llamacpp.tiny import WIDTH

INNER, PATCH, SIDE, MELS = 32, 4, 48, 80


def _layer(prefix, key_bias=True):
    shapes = {f"attn_{part}": (INNER, INNER) for part in ("q", "k", "v", "out")}
    shapes |= {"ln1": (INNER,), "ln2": (INNER,)}
    shapes |= {"ffn_up": (2 * INNER, INNER), "ffn_down": (INNER, 2 * INNER)}
    tensors = _with_biases({f"{prefix}.blk.0.{name}": shape for name, shape in shapes.items()})
    if not key_bias:
        del tensors[f"{prefix}.blk.0.attn_k.bias"]
    return tensors | _with_biases({f"{prefix}.post_ln": (INNER,)})


def _with_biases(shapes):
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


PATCHES = (INNER, 3, PATCH, PATCH)
TENSORS = {
    # Any size of image, and pairs of frames. It goes with a model that has M-RoPE.
    "qwen2vl_merger": _layer("v")
    | {"v.patch_embd.weight": PATCHES, "v.patch_embd.weight.1": PATCHES}
    | _with_biases({"mm.0": (4 * INNER, 4 * INNER), "mm.2": (WIDTH, 4 * INNER)}),
    # 36 tokens, which all see each other.
    "gemma3": _layer("v")
    | {
        "v.patch_embd.weight": PATCHES,
        "v.position_embd.weight": ((SIDE // PATCH) ** 2, INNER),
        "mm.input_projection.weight": (INNER, WIDTH),
        "mm.soft_emb_norm.weight": (INNER,),
    },
    # Whisper's encoder.
    "qwen2a": _layer("a", key_bias=False)
    | _with_biases({"mm.a.fc": (WIDTH, INNER)})
    | {
        "a.position_embd.weight": (1500, INNER),
        "a.conv1d.1.weight": (INNER, MELS, 3),
        "a.conv1d.1.bias": (INNER, 1),
        "a.conv1d.2.weight": (INNER, INNER, 3),
        "a.conv1d.2.bias": (INNER, 1),
    },
}


def write_projector(path, kind):
    modality = "audio" if kind == "qwen2a" else "vision"
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(kind)
    writer.add_bool(f"clip.has_{modality}_encoder", True)
    writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-5)
    sizes = {
        "embedding_length": INNER,
        "feed_forward_length": 2 * INNER,
        "projection_dim": WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
    }
    if modality == "audio":
        sizes["num_mel_bins"] = MELS
    else:
        sizes |= {"image_size": SIDE, "patch_size": PATCH, "projector.scale_factor": 2}
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)
    for key, size in sizes.items():
        writer.add_uint32(f"clip.{modality}.{key}", size)
    random = np.random.default_rng(0)
    for name, shape in TENSORS[kind].items():
        values = random.normal(0, np.prod(shape[1:] or 100) ** -0.5, shape)
        if name.endswith(("ln1.weight", "ln2.weight", "ln.weight", "norm.weight")):
            values += 1
        writer.add_tensor(name, values.astype(np.float16 if len(shape) == 3 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
