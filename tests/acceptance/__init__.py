"""Prove the vLLM path on this machine. `docs/acceptance.md` describes the command."""
