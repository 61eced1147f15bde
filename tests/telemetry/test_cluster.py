"""A real cluster with two routers, under load. The tests share it, and run in this order."""

import asyncio
import json
import math
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml

from cluster.control.metric_definitions import METRICS
from deployments.environment import free_ports
from tests.conftest import SMALL_MODEL
from tests.models import small_gguf
from tests.serving import serving, wait_for
from tests.telemetry.conftest import (
    FILES,
    GATEWAY_SPAN,
    RULES,
    TRACE_ID,
    TRACEPARENT,
    Scrape,
    attributes,
    needs,
)

KEYS = "keys: [{key: none, tenant: first}, {key: operator, tenant: operators, operator: true}]"


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    small_gguf()
    (keys := tmp_path_factory.mktemp("telemetry") / "keys.yaml").write_text(KEYS)
    model = {"source": SMALL_MODEL, "context_length": 512}
    pool = {"engine": "llamacpp", "threads": 1, "max_sequences": 2}
    pool["engine_args"] = {"kv_tokens": 512}
    config = {
        "models": [
            model | {"name": "chat", "pools": [pool]},
            model | {"name": "sleeper", "pools": [pool | {"replicas": {"min": 0, "max": 1}}]},
        ],
        "routers": 2,
        "keys_file": str(keys),
        "limits": {"max_queue": 1},
        "telemetry": {"otlp_endpoint": collector.url},
    }
    with serving(config) as started:
        yield started


def scrape(server):
    return Scrape(httpx.get(f"{server.url}/metrics", headers={"x-api-key": "operator"}, timeout=30))


def settled_scrape(server):
    """An idle replica's last report holds its final counts."""
    return wait_for(lambda: not (seen := scrape(server))("kv_usage_ratio") and seen)


def lines(server):
    return [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]


def post(server, headers=None, **body):
    body = {"model": "chat", "prompt": "Once upon a time", "max_tokens": 2} | body
    headers = {"x-api-key": "none"} | (headers or {})
    return httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=200)


def test_any_router_shows_every_request_at_once_and_each_is_one_line(server):
    replies = []
    for _ in range(6):
        replies.append(post(server))
        assert scrape(server)("generated_tokens_total", tenant="first") == 2 * len(replies)
    seen, *others = (scrape(server) for _ in range(4))
    assert [other.counters for other in others] == [seen.counters] * 3
    assert seen("requests_total", outcome="ok") == 6
    assert seen("cached_tokens_total") == sum(
        reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies
    )
    assert (seen("routers", state="ready"), seen("replicas", state="ready")) == (2, 1)

    wait_for(lambda: len(lines(server)) == 6)
    told = [(r.headers["x-request-id"], r.headers["x-tokenyard-replica"]) for r in replies]
    assert [(line["id"], line["replica"]) for line in lines(server)] == told


def test_an_engines_own_counts_reach_the_metrics(server):
    # Two of these outgrow the cache together. Held to one token, they make the drafts come true.
    def crowd():
        body = {"max_tokens": 480, "logit_bias": {"100": 100}, "temperature": 0}
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda prompt: post(server, prompt=prompt, **body), ["One", "Two"]))
        return scrape(server)("preemptions_total", model="chat", pool="llamacpp")

    wait_for(crowd)
    seen = settled_scrape(server)
    assert 0 < seen("accepted_draft_tokens_total") <= seen("draft_tokens_total")
    assert 'tokenyard_preemptions_total{model="sleeper",pool="llamacpp"} 0.0' in seen.text


def test_a_trace_runs_from_the_gateway_to_the_engine(server, collector):
    replica = post(server, TRACEPARENT).headers["x-tokenyard-replica"]

    def whole():
        spans = {span.name: span for span in collector.spans if span.trace_id.hex() == TRACE_ID}
        return len(spans) == 5 and spans

    spans = wait_for(whole)
    names = {span.span_id.hex(): name for name, span in spans.items()} | {GATEWAY_SPAN: "gateway"}
    assert {name: names[span.parent_span_id.hex()] for name, span in spans.items()} == {
        "POST /v1/completions": "gateway",
        "queue": "POST /v1/completions",
        "generate": "POST /v1/completions",
        "prefill": "generate",
        "decode": "generate",
    }
    assert attributes(spans["generate"])["tokenyard.replica"] == replica


@pytest.fixture
def prometheus(server, tmp_path):
    """Asks a Prometheus that scrapes as the chart has it do."""
    target = {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "ai"}}
    job = {"job_name": "tokenyard", "authorization": {"credentials": "operator"}}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [job | {"static_configs": [target]}],
    }
    (file := tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--config.file={file}", f"--web.listen-address={address}"]

    def ask(path, **parameters):
        with suppress(httpx.TransportError):
            reply = httpx.get(f"http://{address}/api/v1/{path}", params=parameters, timeout=30)
            return reply.status_code != 503 and reply.raise_for_status().json()["data"]

    with subprocess.Popen(["prometheus", *flags, f"--storage.tsdb.path={tmp_path}"]) as process:
        try:
            wait_for(lambda: (up := ask("query", query="up == 1")) and up["result"])
            yield ask
        finally:
            process.terminate()


def filled(query):
    """As Grafana does it."""
    return (
        query.replace("$__rate_interval", "5m").replace("$namespace", "ai").replace("$model", ".*")
    )


@needs("prometheus")
async def test_prometheus_finds_data_for_every_panel_and_rule(server, prometheus):
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    panels = [filled(t["expr"]) for panel in dashboard["panels"] for t in panel.get("targets", ())]

    def values(query):
        return [float(row["value"][1]) for row in prometheus("query", query=query)["result"]]

    def saw_the_load():
        gauges = "running_sequences", "waiting_sequences", "kv_usage_ratio"
        queries = [f"max_over_time(tokenyard_{gauge}[5m])" for gauge in gauges]
        queries.append('rate(tokenyard_refusals_total{reason="overloaded"}[2m])')
        return all(any(values(query)) for query in queries)

    async with asyncio.timeout(300):
        while not saw_the_load():
            crowd = (asyncio.to_thread(post, server, max_tokens=32) for _ in range(8))
            await asyncio.gather(*crowd, asyncio.to_thread(post, server, model="none"))

    # Of a rule, the quantity that it compares with a threshold.
    rules = [re.split(r"\s(?:>|==)\s", rule["expr"])[0] for rule in RULES]
    for query in [*panels, *rules]:
        assert any(map(math.isfinite, values(query))), query
    (group,) = prometheus("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus(f"label/{label}/values", **{"match[]": filled(series)})

    seen = scrape(server)
    assert len([family for family in seen.families if family.samples]) == len(METRICS)
    assert len({line["router"] for line in lines(server)}) == 2
    assert seen("pool_state", model="sleeper", state="asleep") == 1
    assert seen("replicas", model="sleeper") == seen("target_replicas", model="sleeper") == 0


def titled(server, title):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    return next(p for p in processes if p.cmdline() and p.cmdline()[0].startswith(title))


def next_scrape(server):
    def attempt():
        with suppress(httpx.HTTPError):
            return scrape(server)

    return wait_for(attempt)


async def test_scrapes_of_a_silent_head_say_so_and_hold_up_no_request(server):
    controller = titled(server, "ray::ServeController")
    controller.suspend()
    try:
        async with httpx.AsyncClient(headers={"x-api-key": "operator"}, timeout=60) as client:
            # More than both routers have threads.
            replies = await asyncio.gather(
                *(client.get(f"{server.url}/metrics") for _ in range(70))
            )
        assert post(server).status_code == 200
    finally:
        controller.resume()
    seen = Scrape(replies[0])
    assert (seen("problems"), seen("slots", model="chat")) == (1, 2)
    assert "tokenyard_replicas{" not in seen.text


def test_counters_outlive_a_router_the_coordinator_and_a_replica(server):
    before = settled_scrape(server).counters
    os.kill(server.status()["routers"][0]["pid"], signal.SIGKILL)
    assert next_scrape(server).counters == before
    titled(server, "ray::Coordinator").kill()
    assert next_scrape(server).counters == before
    os.kill(server.replicas()[0]["pid"], signal.SIGKILL)
    assert next_scrape(server).counters == before
    tokens = post(server).json()["usage"]["completion_tokens"]
    earlier = before["tokenyard_generated_tokens_total", "chat", "first"]
    assert scrape(server)("generated_tokens_total") == earlier + tokens


def test_a_restarted_controller_lists_no_ready_replica_without_its_pid(server):
    (before,) = wait_for(server.replicas)
    titled(server, "ray::ServeController").kill()
    assert wait_for(server.replicas) == [before]
