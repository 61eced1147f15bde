"""Each alert fires on its own trouble, and none on a cluster that is well."""

import subprocess

import yaml

from cluster.control.metric_definitions import METRICS
from tests.serving import ROOT
from tests.telemetry.conftest import FILES, RULES, needs

POOL = 'model="chat",pool="cpu"'
TTFT, ROUTER = "tokenyard_time_to_first_token_seconds_bucket", "tokenyard_router_seconds_bucket"
FAULTS = f'tokenyard_kv_faults_total{{{POOL},kind="write"}}'

# For each series, its first value and its rise each minute.
WELL = {
    'up{job="tokenyard"}': (1, 0),
    f'tokenyard_pool_state{{{POOL},state="failed"}}': (0, 0),
    'tokenyard_requests_total{model="chat",outcome="ok"}': (0, 100),
    'tokenyard_requests_total{model="chat",outcome="failed"}': (0, 1),
    'tokenyard_requests_total{model="chat",outcome="refused"}': (0, 500),
    f"tokenyard_target_replicas{{{POOL}}}": (2, 0),
    f'tokenyard_replicas{{{POOL},state="ready"}}': (2, 0),
    'tokenyard_refusals_total{model="chat",reason="rate_limit"}': (0, 500),
    f'{TTFT}{{model="chat",le="1.0"}}': (0, 100),
    f'{TTFT}{{model="chat",le="30.0"}}': (0, 100),
    f'{TTFT}{{model="chat",le="+Inf"}}': (0, 100),
    f'{ROUTER}{{model="chat",le="0.01"}}': (0, 100),
    f'{ROUTER}{{model="chat",le="1.0"}}': (0, 100),
    f'{ROUTER}{{model="chat",le="+Inf"}}': (0, 100),
    f"tokenyard_kv_usage_ratio{{{POOL}}}": (0.7, 0),
    FAULTS: (40, 0.2),
    'tokenyard_failovers_total{model="chat"}': (3, 0),
    'tokenyard_tool_calls_total{model="chat"}': (0, 100),
    'tokenyard_broken_tool_calls_total{model="chat"}': (0, 1),
    "tokenyard_problems": (0, 0),
}
TROUBLES = {
    "Down": {'up{job="tokenyard"}': (0, 0)},
    "PoolFailed": {f'tokenyard_pool_state{{{POOL},state="failed"}}': (1, 0)},
    "RequestsFailing": {'tokenyard_requests_total{model="chat",outcome="failed"}': (0, 5)},
    "ReplicasMissing": {f'tokenyard_replicas{{{POOL},state="ready"}}': (1, 0)},
    "Overloaded": {'tokenyard_refusals_total{model="chat",reason="overloaded"}': (0, 1)},
    "SlowFirstToken": {f'{TTFT}{{model="chat",le="1.0"}}': (0, 80)},
    "SlowRouters": {f'{ROUTER}{{model="chat",le="0.01"}}': (0, 10)},
    "KvCacheFull": {f"tokenyard_kv_usage_ratio{{{POOL}}}": (0.95, 0)},
    "KvCacheFaults": {FAULTS: (0, 1)},
    "FailingOver": {'tokenyard_failovers_total{model="chat"}': (0, 1)},
    "BrokenToolCalls": {'tokenyard_broken_tool_calls_total{model="chat"}': (0, 10)},
    "Problem": {"tokenyard_problems": (1, 0)},
}


def case(series, firing):
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [{"series": s, "values": f"{a}+{b}x30"} for s, (a, b) in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "25m", "exp_samples": expected}],
    }


def promtool(folder, cases):
    suite = {"rule_files": [str(FILES / "alerts.yaml")], "tests": cases}
    (file := folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    return subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)


@needs("promtool")
def test_each_alert_fires_alone(tmp_path):
    assert [f"Tokenyard{name}" for name in TROUBLES] == [rule["alert"] for rule in RULES]
    cases = [case(WELL | trouble, [f"Tokenyard{name}"]) for name, trouble in TROUBLES.items()]
    result = promtool(tmp_path, [case(WELL, []), *cases])
    assert result.returncode == 0, result.stdout + result.stderr


@needs("promtool")
def test_one_burst_of_cache_faults_never_fires(tmp_path):
    ever = 'count by (alertstate) (last_over_time(ALERTS{alertname="TokenyardKvCacheFaults"}[1h]))'
    pending = [{"labels": '{alertstate="pending"}', "value": 1}]
    burst = {
        "interval": "1m",
        "input_series": [{"series": FAULTS, "values": "0x5 500x35"}],
        "promql_expr_test": [{"expr": ever, "eval_time": "40m", "exp_samples": pending}],
    }
    result = promtool(tmp_path, [burst])
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_metric_has_a_panel_or_an_alert():
    queries = (FILES / "dashboard.json").read_text() + (FILES / "alerts.yaml").read_text()
    assert [metric.name for metric in METRICS if metric.name not in queries] == []


def test_the_manual_has_every_metric_and_alert():
    manual = (ROOT / "docs/operations.md").read_text()
    names = [*(metric.name for metric in METRICS), *(rule["alert"] for rule in RULES)]
    assert [name for name in names if f"`{name}`" not in manual] == []
