"""The engine's load, from the statistics that vLLM's scheduler sends after every step."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from cluster.contract import Load


class Meter(StatLoggerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        self.load = Load(progress=0, kv_usage=0.0)

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats is not None:
            self.load = Load(self.load.progress + 1, scheduler_stats.kv_cache_usage)

    def log_engine_initialized(self) -> None:
        """Required by vLLM."""
