"""Prefixes beyond the KV cache: in memory, on disk and on other replicas."""
