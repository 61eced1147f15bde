from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session", autouse=True)
def attached_kernels():
    """They must be attached before any test loads a model by other means than an engine."""
    if find_spec("llama_cpp"):
        from worker.llamacpp.kernels.selection import extensions

        extensions()
