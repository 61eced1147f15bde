"""vLLM's KV cache as a `PrefixCache`: its tiers, what it holds, and transfers to other replicas."""
