"""The tensors and GGUF keys of tiny models: each kind of memory, and the current families."""

from dataclasses import dataclass, field

VOCABULARY, WIDTH, HEADS, WINDOW = 300, 64, 2, 16
HEAD = WIDTH // HEADS
EXPERT_COUNT, LAYER_INPUT = 4, 32


@dataclass(frozen=True)
class Architecture:
    layers: list[dict]
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # Those outside the layers.
    scales: dict = field(default_factory=dict)  # Factors for the values of a layer's tensors.


ATTENTION = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
BIASES = {f"attn_{name}.bias": (WIDTH,) for name in "qkv"}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
PROJECTIONS = {f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
FEED_FORWARD = {"ffn_norm.weight": (WIDTH,), **PROJECTIONS}
POST_ATTENTION_NORM = {"post_attention_norm.weight": (WIDTH,)}
POST_NORMS = POST_ATTENTION_NORM | {"post_ffw_norm.weight": (WIDTH,)}
OUTPUT = {"output.weight": (VOCABULARY, WIDTH)}
SLIDING_WINDOW = {"attention.sliding_window": WINDOW}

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
MAMBA_KEYS = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 2 * WIDTH,
    "ssm.state_size": 16,
    "ssm.time_step_rank": 4,
}

GATED_DELTA_NET = {
    "attn_qkv.weight": (3 * WIDTH, WIDTH),
    "attn_gate.weight": (WIDTH, WIDTH),
    "ssm_conv1d.weight": (3 * WIDTH, 4),
    "ssm_dt.bias": (HEADS,),
    "ssm_a": (HEADS,),
    "ssm_beta.weight": (HEADS, WIDTH),
    "ssm_alpha.weight": (HEADS, WIDTH),
    "ssm_norm.weight": (HEAD,),
    "ssm_out.weight": (WIDTH, WIDTH),
}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q.weight": (2 * WIDTH, WIDTH)}
QWEN35 = Architecture(
    [mixer | POST_ATTENTION_NORM | PROJECTIONS for mixer in (GATED_DELTA_NET, GATED_ATTENTION)],
    {
        "full_attention_interval": 2,
        "rope.dimension_sections": [6, 5, 5, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": WIDTH,
        "ssm.state_size": HEAD,
        "ssm.time_step_rank": HEADS,
        "ssm.group_count": HEADS,
    },
    OUTPUT,
    # With a slow decay, a wrong recurrent state still shows many tokens later.
    {"ssm_a": 0.01},
)

GEMMA3_LAYER = ATTENTION | HEAD_NORMS | FEED_FORWARD | POST_NORMS
GEMMA4_LAYER = GEMMA3_LAYER | {
    "inp_gate.weight": (LAYER_INPUT, WIDTH),
    "proj.weight": (WIDTH, LAYER_INPUT),
    "post_norm.weight": (WIDTH,),
}
SHARED_KV_LAYER = {
    name: shape for name, shape in GEMMA4_LAYER.items() if not name.startswith(("attn_k", "attn_v"))
}
GEMMA4 = Architecture(
    [GEMMA4_LAYER] * 2 + [SHARED_KV_LAYER] * 2,
    {
        **SLIDING_WINDOW,
        "attention.sliding_window_pattern": [True, False] * 2,
        "attention.shared_kv_layers": 2,
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "embedding_length_per_layer_input": LAYER_INPUT,
    },
    {
        **OUTPUT,
        "rope_freqs.weight": (HEAD // 2,),
        "per_layer_token_embd.weight": (VOCABULARY, 4 * LAYER_INPUT),
        "per_layer_model_proj.weight": (4 * LAYER_INPUT, WIDTH),
        "per_layer_proj_norm.weight": (LAYER_INPUT,),
    },
    # Gemma 4 does not scale its scores. Unscaled, a query would attend to one token only.
    {"attn_q_norm.weight": HEAD**-0.5},
)

SINKS = {"attn_sinks.weight": (HEADS,), "attn_output.bias": (WIDTH,)}
EXPERTS = {
    "ffn_gate_inp.weight": (EXPERT_COUNT, WIDTH),
    "ffn_gate_inp.bias": (EXPERT_COUNT,),
    **{f"ffn_{name}_exps.weight": (EXPERT_COUNT, WIDTH, WIDTH) for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps.bias": (EXPERT_COUNT, WIDTH) for name in ("gate", "up", "down")},
}
GPT_OSS = Architecture(
    [ATTENTION | BIASES | SINKS | POST_ATTENTION_NORM | EXPERTS] * 2,
    {
        **SLIDING_WINDOW,
        "expert_count": EXPERT_COUNT,
        # All are used: rounding could change a choice among them, and with it the logits.
        "expert_used_count": EXPERT_COUNT,
        "expert_feed_forward_length": WIDTH,
    },
    OUTPUT,
    # Otherwise the biases and experts outweigh what attention reads from the cache.
    {"attn_v.weight": 4},
)

# Where there is a sliding window, the first layer has it and the second has none.
ARCHITECTURES = {
    "llama": Architecture([ATTENTION | FEED_FORWARD] * 2),
    "gemma2": Architecture([ATTENTION | FEED_FORWARD | POST_NORMS] * 2, SLIDING_WINDOW),
    "qwen2vl": Architecture(  # It has M-RoPE.
        [ATTENTION | BIASES | FEED_FORWARD] * 2, {"rope.dimension_sections": [2, 3, 11, 0]}
    ),
    "mamba": Architecture([MAMBA] * 2, MAMBA_KEYS),
    "jamba": Architecture(
        [MAMBA | MAMBA_NORMS | FEED_FORWARD, ATTENTION | FEED_FORWARD],
        MAMBA_KEYS | {"attention.head_count_kv": [0, HEADS]},
    ),
    "qwen35": QWEN35,
    "gemma3": Architecture(
        [GEMMA3_LAYER] * 2, SLIDING_WINDOW | {"attention.sliding_window_pattern": 2}, OUTPUT
    ),
    "gemma4": GEMMA4,
    "gpt-oss": GPT_OSS,
}
