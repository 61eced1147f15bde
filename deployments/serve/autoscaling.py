"""Our scaling policy, as Serve's controller calls it on each turn of its loop."""

import logging
import statistics
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.config import AutoscalingContext

from cluster.control.autoscaler import Autoscaler, Signals
from deployments.serve.coordinator import find_coordinator

logger = logging.getLogger("ray.serve")

_ASK_EVERY_S = 0.5


class Policy:
    def __init__(self, pool: list[str] | None, **scaler: Any) -> None:
        self._pool = tuple(pool) if pool else None  # None scales the routers.
        self._scaler = Autoscaler(**scaler)
        self._coordinator = find_coordinator()
        self._question: Any = None
        self._asked_at = 0.0
        self._demand = 0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now, target = time.monotonic(), context.target_num_replicas
        reported = context.aggregated_metrics or {}
        kv_usage = reported.get("kv_usage", {}).values()
        # An engine may choose its own number of slots. A pool at zero keeps the last that it had.
        slots = round(max(reported.get("slots", {}).values(), default=0))
        self._scaler.slots = slots or self._scaler.slots
        signals = Signals(
            target=target,
            serving=len(context.running_replicas),
            # Serve counts only the calls that it has seen, and not the routers' queues.
            demand=max(context.total_num_requests, self._routers_demand(now)),
            kv_usage=statistics.fmean(kv_usage) if kv_usage else 0.0,
        )
        decision = self._scaler.decide(signals, now)
        if decision is None:
            return target, {}
        line = f"from {target} to {decision.replicas}: {decision.reason}"
        logger.info("Scaling %s %s", context.app_name, line)
        self._coordinator.record_decision.remote(context.app_name, line)
        return decision.replicas, {}

    def _routers_demand(self, now: float) -> int:
        """The latest answer. The controller's loop must never wait for one."""
        if self._pool and now - self._asked_at >= _ASK_EVERY_S:
            self._demand = 0
            if self._question is not None:
                with suppress(RayError):
                    self._demand = ray.get(self._question, timeout=0)
            self._question, self._asked_at = self._coordinator.demand.remote(self._pool), now
        return self._demand
