"""Looks inside a generation, in a context of its own on the weights that serve the traffic."""

from worker.llamacpp.inspection.inspector import Inspector

__all__ = ["Inspector"]
