"""The CUDA engine: vLLM behind the contract."""
