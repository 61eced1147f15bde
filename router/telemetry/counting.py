"""What a request adds to the metrics when it ends."""

from typing import get_args

from cluster.control import metric_definitions
from router.telemetry.metrics import Tally
from router.telemetry.record import Outcome, Record


def open_series(tally: Tally, model: str, tenant: str | None = None) -> None:
    """Prometheus finds no increase in a series' first sample, so each starts at 0."""
    for metric in metric_definitions.METRICS:
        if metric.kind != "gauge" and metric.labels == ("model",):
            tally.cell(metric, model)
        elif tenant is not None and metric.labels == ("model", "tenant"):
            tally.cell(metric, model, tenant)
    if tenant is not None:
        for outcome in get_args(Outcome):
            tally.cell(metric_definitions.REQUESTS, model, tenant, outcome)


def count(record: Record) -> None:
    tally, model, tenant = record.tally, record.model, record.tenant
    outcome, reason = record.outcome
    if outcome == "ok" and record.options is None:
        return  # It needed no engine, as a list of the models does not.
    tally.add(metric_definitions.REQUESTS, 1, model, tenant, outcome)
    if outcome == "refused":
        tally.add(metric_definitions.REFUSALS, 1, model, tenant, reason or "")
    elif outcome == "ok":
        tally.observe(metric_definitions.DURATION, record.elapsed_s, model)
    if record.usage:
        tally.add(metric_definitions.PROMPT_TOKENS, record.usage.prompt, model, tenant)
        tally.add(metric_definitions.CACHED_TOKENS, record.usage.cached, model, tenant)
        tally.add(metric_definitions.TOOL_CALLS, record.tool_calls, model)
        tally.add(metric_definitions.BROKEN_TOOL_CALLS, record.broken_tool_calls, model)
