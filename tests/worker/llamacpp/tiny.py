"""Random two-layer models, one for each kind of memory that llama.cpp has."""

import gguf
import numpy as np

VOCABULARY, WIDTH, HEADS, CONTEXT, WINDOW = 300, 64, 2, 1024, 16

ATTENTION = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
BIASES = {f"attn_{name}.bias": (WIDTH,) for name in "qkv"}
FEED_FORWARD = {
    "ffn_norm.weight": (WIDTH,),
    **{f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
}
POST_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
MAMBA = {
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (4 + 2 * 16, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 4),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
MAMBA_NORMS = {"ssm_dt_norm.weight": (4,), "ssm_b_norm.weight": (16,), "ssm_c_norm.weight": (16,)}
LAYERS = {
    "llama": [ATTENTION | FEED_FORWARD] * 2,
    "gemma2": [ATTENTION | FEED_FORWARD | POST_NORMS] * 2,  # The first has a sliding window.
    "qwen2vl": [ATTENTION | BIASES | FEED_FORWARD] * 2,  # It has M-RoPE.
    "mamba": [MAMBA] * 2,
    "jamba": [MAMBA | MAMBA_NORMS | FEED_FORWARD, ATTENTION | FEED_FORWARD],
}


def write_tiny(path, architecture, long_rope_after=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    words = [f"<0x{byte:02X}>" for byte in range(256)]
    writer.add_token_list(words + [f"w{number}" for number in range(256, VOCABULARY)])
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(2)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0, HEADS] if architecture == "jamba" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "gemma2":
        writer.add_sliding_window(WINDOW)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([2, 3, 11, 0])
    if architecture in ("mamba", "jamba"):
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)}
    for number, layer in enumerate(LAYERS.get(architecture, ())):
        for name, shape in {"attn_norm.weight": (WIDTH,), **layer}.items():
            shapes[f"blk.{number}.{name}"] = shape
    if long_rope_after:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(long_rope_after)
        for name, factor in ("short", 1), ("long", 8):
            writer.add_tensor(f"rope_factors_{name}.weight", np.full(WIDTH // 4, factor, "f4"))
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(0, shape[-1] ** -0.5, shape)
        if "norm" in name:
            values = np.ones(shape)
        elif name.endswith("ssm_a"):
            values = -abs(values)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
