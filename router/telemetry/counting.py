"""What a request adds to the metrics when it ends."""

from typing import get_args

from cluster import metrics
from router.telemetry.record import Outcome, Record
from router.telemetry.tally import Tally


def open_series(tally: Tally, model: str, tenant: str | None = None) -> None:
    """Prometheus finds no increase in a series' first sample, so each starts at 0."""
    for metric in metrics.METRICS:
        if metric.kind != "gauge" and metric.labels == ("model",):
            tally.cell(metric, model)
        elif tenant is not None and metric.labels == ("model", "tenant"):
            tally.cell(metric, model, tenant)
    if tenant is not None:
        for outcome in get_args(Outcome):
            tally.cell(metrics.REQUESTS, model, tenant, outcome)


def count(record: Record) -> None:
    tally, model, tenant = record.tally, record.model, record.tenant
    outcome, reason = record.outcome
    if outcome == "ok" and record.options is None:
        return  # It needed no engine, as a list of the models does not.
    tally.add(metrics.REQUESTS, 1, model, tenant, outcome)
    if outcome == "refused":
        tally.add(metrics.REFUSALS, 1, model, tenant, reason or "")
    elif outcome == "ok":
        tally.observe(metrics.DURATION, record.elapsed_s, model)
    if record.usage:
        tally.add(metrics.PROMPT_TOKENS, record.usage.prompt, model, tenant)
        tally.add(metrics.CACHED_TOKENS, record.usage.cached, model, tenant)
        tally.add(metrics.TOOL_CALLS, record.tool_calls, model)
        tally.add(metrics.BROKEN_TOOL_CALLS, record.broken_tool_calls, model)
