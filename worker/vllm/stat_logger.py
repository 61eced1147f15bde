"""The engine's load, from the statistics that vLLM's scheduler sends after every step."""

import logging
from typing import Any

from cluster.protocol.engine import Load
from worker.vllm.borrowed import Hook

logger = logging.getLogger(__name__)


class LoadLogger:
    def __init__(self) -> None:
        self.load = Load(progress=0, kv_usage=0.0)
        self.works = False  # Until vLLM has taken the stat logger.

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if not self.works:
            return
        try:
            self.load = _after_step(self.load, scheduler_stats, iteration_stats)
        except Exception as error:  # Raised into vLLM, it would end every stream.
            self.works, self.load = False, Load(self.load.progress, kv_usage=0.0)
            logger.warning("vLLM's statistics cannot be read, so %s: %s", Hook.STATS.value, error)

    def stat_logger(self, *_: Any, **__: Any) -> Any:
        """A factory for `AsyncLLM`'s `stat_loggers`."""
        from vllm.v1.metrics.loggers import StatLoggerBase

        stat_logger = self

        class StatLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self) -> None:
                stat_logger.works = True

            def record(self, *args: Any, **kwargs: Any) -> None:
                stat_logger.record(*args, **kwargs)

            def log_engine_initialized(self) -> None:
                """Required by vLLM."""

        return StatLogger()


def _after_step(load: Load, scheduler: Any, iteration: Any) -> Load:
    if scheduler is None:
        return load
    # vLLM 0.35 moved this count from the iteration's statistics to the scheduler's.
    counter = scheduler if hasattr(scheduler, "num_preempted_reqs") else iteration
    drafts = scheduler.spec_decoding_stats
    accepted = drafts.num_accepted_tokens if drafts else 0
    return Load(
        progress=load.progress + 1,
        kv_usage=scheduler.kv_cache_usage,
        waiting=scheduler.num_waiting_reqs + scheduler.num_skipped_waiting_reqs,
        preemptions=load.preemptions + (counter.num_preempted_reqs if counter else 0),
        draft_tokens=load.draft_tokens + (drafts.num_draft_tokens if drafts else 0),
        accepted_draft_tokens=load.accepted_draft_tokens + accepted,
    )
