"""Sizes an engine to its model and its memory, and loads it."""
