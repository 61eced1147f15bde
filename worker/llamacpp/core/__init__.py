"""The continuous-batching loop, its scheduler and its KV cache."""
