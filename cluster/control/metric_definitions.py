"""Every metric of `/metrics`. A label's values come from the configuration or from a fixed set."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()


METRICS: list[Metric] = []

# From a millisecond to ten minutes, in steps of about a half, so that a quantile means something.
_SECONDS = (
    *(0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2),
    *(0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0),
    600.0,
)


def _listed(metric: Metric) -> Metric:
    METRICS.append(metric)
    return metric


def _counter(name: str, help: str, *labels: str) -> Metric:
    return _listed(Metric(name, "counter", help, ("model", *labels)))


def _timing(name: str, help: str) -> Metric:
    return _listed(Metric(name, "histogram", help, ("model",), _SECONDS))


def _gauge(name: str, help: str, *labels: str) -> Metric:
    return _listed(Metric(name, "gauge", help, labels))


REQUESTS = _counter(
    "tokenyard_requests_total",
    "Requests that have ended: ok, cancelled, refused or failed.",
    "tenant",
    "outcome",
)
REFUSALS = _counter("tokenyard_refusals_total", "Refused requests, by reason.", "tenant", "reason")
PROMPT_TOKENS = _counter(
    "tokenyard_prompt_tokens_total", "Tokens of prompts, cached ones included.", "tenant"
)
CACHED_TOKENS = _counter(
    "tokenyard_cached_tokens_total", "Tokens of prompts that a prefix cache held.", "tenant"
)
GENERATED_TOKENS = _counter("tokenyard_generated_tokens_total", "Tokens of answers.", "tenant")
FAILOVERS = _counter("tokenyard_failovers_total", "Times that a sequence lost its replica.")
HANDOVERS = _counter(
    "tokenyard_handovers_total", "Running sequences that moved off a draining replica."
)
PAUSES = _counter(
    "tokenyard_pauses_total", "Running sequences that gave up their slot to another tenant."
)
REMOTE_PREFILLS = _counter(
    "tokenyard_remote_prefills_total",
    "Long prompts for a prefill pool: done there, skipped as it had no room, or failed.",
    "outcome",
)
TOOL_CALLS = _counter("tokenyard_tool_calls_total", "Tool calls passed on to clients.")
BROKEN_TOOL_CALLS = _counter(
    "tokenyard_broken_tool_calls_total", "Tool calls that a model began and did not complete."
)
PREEMPTIONS = _counter(
    "tokenyard_preemptions_total",
    "Times that an engine put a running sequence back to wait, for lack of KV cache.",
    "pool",
)
DRAFT_TOKENS = _counter("tokenyard_draft_tokens_total", "Tokens that speculation proposed.", "pool")
ACCEPTED_DRAFT_TOKENS = _counter(
    "tokenyard_accepted_draft_tokens_total", "Proposed tokens that the model accepted.", "pool"
)
KV_LOADED_TOKENS = _counter(
    "tokenyard_kv_loaded_tokens_total",
    "Tokens whose cache was loaded and not computed, by source: memory, disk or peer.",
    "pool",
    "source",
)
KV_FAULTS = _counter(
    "tokenyard_kv_faults_total",
    "Faults of the prefix cache, which cost a recomputation: read, write, peer or load.",
    "pool",
    "kind",
)

FIRST_TOKEN = _timing(
    "tokenyard_time_to_first_token_seconds", "From a request's arrival to its first token."
)
QUEUE = _timing("tokenyard_queue_seconds", "A request's wait for a slot, or for a pool to wake.")
ROUTER = _timing("tokenyard_router_seconds", "The router's work before it calls a replica.")
BETWEEN_TOKENS = _timing("tokenyard_inter_token_seconds", "From one token to the next.")
DURATION = _timing("tokenyard_request_seconds", "From the arrival of an ok request to its end.")

RUNNING = _gauge("tokenyard_running_sequences", "Sequences on a replica.", "model", "pool")
WAITING = _gauge("tokenyard_waiting_sequences", "Sequences in the routers' queues.", "model")
ENGINE_WAITING = _gauge(
    "tokenyard_engine_waiting_sequences",
    "Sequences on a replica that its engine does not run yet, or has preempted.",
    "model",
    "pool",
)
SLOTS = _gauge("tokenyard_slots", "Sequences that a pool can run at once now.", "model", "pool")
KV_USAGE = _gauge(
    "tokenyard_kv_usage_ratio",
    "The part of the KV cache that running sequences hold, as the mean of a pool's replicas.",
    "model",
    "pool",
)
KV_STORED_BYTES = _gauge(
    "tokenyard_kv_stored_bytes",
    "Cached prefixes in the memory of all a pool's replicas, and in its fullest folder on disk.",
    "model",
    "pool",
    "tier",
)
REPLICAS = _gauge(
    "tokenyard_replicas",
    "Replicas that are starting, ready or draining.",
    "model",
    "pool",
    "engine",
    "state",
)
TARGET_REPLICAS = _gauge("tokenyard_target_replicas", "Replicas asked for.", "model", "pool")
POOL_STATE = _gauge(
    "tokenyard_pool_state",
    "1 for the state that a pool is in: ready, starting, asleep or failed.",
    "model",
    "pool",
    "state",
)
ROUTERS = _gauge("tokenyard_routers", "Routers that are starting, ready or draining.", "state")
PROBLEMS = _gauge("tokenyard_problems", "How many problems /status lists.")
