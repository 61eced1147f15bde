"""What a KV cache that outlives eviction, a restart and its replica is worth, on llama.cpp."""
