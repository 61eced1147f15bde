import pytest

from tests.worker.llamacpp.tiny import write_tiny
from worker.llamacpp.engine import LlamaCppEngine


@pytest.fixture
async def start(tmp_path):
    """Start engines on tiny random models, and close them after the test."""
    engines = []

    def start_engine(architecture="llama", long_rope_after=None, **settings):
        path = write_tiny(tmp_path / f"{len(engines)}.gguf", architecture, long_rope_after)
        settings = {"context_length": 256, "max_sequences": 4, "threads": 1, **settings}
        engines.append(LlamaCppEngine(path, **settings))
        return engines[-1]

    yield start_engine
    for engine in engines:
        await engine.close()
