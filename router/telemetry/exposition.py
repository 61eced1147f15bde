"""The page that Prometheus scrapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from cluster.control import metric_definitions
from cluster.control.metrics_aggregator import ClusterMetrics, Samples, Series
from cluster.protocol.kv_cache import Fault, Source
from router.status import POOL_STATES, PROCESS_STATES

Rows = list[tuple[Series, tuple[float, ...]]]

# Each with the labels that follow the pool's.
_FROM_ENGINES: tuple[Series, ...] = (
    (metric_definitions.ENGINE_WAITING.name,),
    (metric_definitions.PREEMPTIONS.name,),
    (metric_definitions.DRAFT_TOKENS.name,),
    (metric_definitions.ACCEPTED_DRAFT_TOKENS.name,),
    *((metric_definitions.KV_LOADED_TOKENS.name, source) for source in get_args(Source)),
    *((metric_definitions.KV_FAULTS.name, kind) for kind in get_args(Fault)),
)


def exposition(reading: ClusterMetrics, status: Mapping[str, Any]) -> bytes:
    """`status` is what `/status` says."""
    fleet = {series: (value,) for series, value in _fleet(status, reading)}
    # Prometheus finds no increase in a series' first sample, so each starts at 0.
    zeros: Samples = {
        (name, model["name"], pool["name"], *labels): (0,)
        for name, *labels in _FROM_ENGINES
        for model in status["models"]
        for pool in model["pools"]
    }
    return generate_latest(_Page({**zeros, **reading.snapshot.totals(), **reading.gauges, **fleet}))


@dataclass(frozen=True)
class _Page(Collector):
    samples: Samples

    def collect(self) -> Iterator[Family]:
        rows: dict[str, Rows] = defaultdict(list)
        for series, values in sorted(self.samples.items()):
            rows[series[0]].append((series[1:], values))
        return (_family(metric, rows[metric.name]) for metric in metric_definitions.METRICS)


def _family(metric: metric_definitions.Metric, rows: Rows) -> Family:
    if metric.kind == "histogram":
        histogram = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        bounds = [*map(str, metric.buckets), "+Inf"]
        for labels, (*counts, total) in rows:
            histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return histogram
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(metric.name, metric.help, labels=metric.labels)
    for labels, (value,) in rows:
        family.add_metric(labels, value)
    return family


def _fleet(status: Mapping[str, Any], reading: ClusterMetrics) -> Iterator[tuple[Series, float]]:
    yield (metric_definitions.PROBLEMS.name,), len(status["problems"])
    # The head lists this router at least. If it is silent, replicas are unknown and not zero.
    listed = bool(status["routers"])
    for state in PROCESS_STATES if listed else ():
        yield (
            (metric_definitions.ROUTERS.name, state),
            sum(r["state"] == state for r in status["routers"]),
        )
    for model in status["models"]:
        for pool in model["pools"]:
            place = model["name"], pool["name"]
            yield (metric_definitions.SLOTS.name, *place), pool["slots"]
            for state in POOL_STATES:
                yield (metric_definitions.POOL_STATE.name, *place, state), pool["state"] == state
            if not listed:
                continue
            replicas = [r for r in status["replicas"] if (r["model"], r["pool"]) == place]
            usages = [reading.kv_usage.get(r["id"], 0.0) for r in replicas if r["state"] == "ready"]
            yield (metric_definitions.KV_USAGE.name, *place), fmean(usages or [0.0])
            caches = (reading.caches.get(replica["id"]) for replica in replicas)
            stored = [cache.stored_bytes for cache in caches if cache]
            memory = sum(each.get("memory", 0) for each in stored)
            yield (metric_definitions.KV_STORED_BYTES.name, *place, "memory"), memory
            # Replicas that share a folder each report all of it.
            disk = max((each.get("disk", 0) for each in stored), default=0)
            yield (metric_definitions.KV_STORED_BYTES.name, *place, "disk"), disk
            yield (metric_definitions.TARGET_REPLICAS.name, *place), pool["target"] or 0
            for state in PROCESS_STATES:
                count = sum(replica["state"] == state for replica in replicas)
                yield (metric_definitions.REPLICAS.name, *place, pool["engine"], state), count
