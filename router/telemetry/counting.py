"""What a request adds to the metrics when it ends."""

from typing import get_args

from cluster.control import metric_definitions
from router.telemetry.metrics import MetricsRegistry
from router.telemetry.record import Outcome, Record


def open_series(metrics: MetricsRegistry, model: str, tenant: str | None = None) -> None:
    """Prometheus finds no increase in a series' first sample, so each starts at 0."""
    for metric in metric_definitions.METRICS:
        if metric.kind != "gauge" and metric.labels == ("model",):
            metrics.cell(metric, model)
        elif tenant is not None and metric.labels == ("model", "tenant"):
            metrics.cell(metric, model, tenant)
    if tenant is not None:
        for outcome in get_args(Outcome):
            metrics.cell(metric_definitions.REQUESTS, model, tenant, outcome)


def count(record: Record) -> None:
    metrics, model, tenant = record.metrics, record.model, record.tenant
    outcome, reason = record.outcome
    if outcome == "ok" and record.options is None:
        return  # It needed no engine, as a list of the models does not.
    metrics.add(metric_definitions.REQUESTS, 1, model, tenant, outcome)
    if outcome == "refused":
        metrics.add(metric_definitions.REFUSALS, 1, model, tenant, reason or "")
    elif outcome == "ok":
        metrics.observe(metric_definitions.DURATION, record.elapsed_s, model)
    if record.usage:
        metrics.add(metric_definitions.PROMPT_TOKENS, record.usage.prompt, model, tenant)
        metrics.add(metric_definitions.CACHED_TOKENS, record.usage.cached, model, tenant)
        metrics.add(metric_definitions.TOOL_CALLS, record.tool_calls, model)
        metrics.add(metric_definitions.BROKEN_TOOL_CALLS, record.broken_tool_calls, model)
