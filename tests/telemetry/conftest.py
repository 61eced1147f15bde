import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.router.api.conftest import serve, server  # noqa: F401
from tests.serving import ROOT

FILES = ROOT / "helm/tokenyard/files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
TRACE_ID, GATEWAY_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-{GATEWAY_SPAN}-01"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


class Scrape:
    def __init__(self, reply):
        self.text = reply.raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))

    def __call__(self, name, **labels):
        """The sum of the samples with these labels, of which there must be one at least."""
        found = [
            sample.value
            for family in self.families
            for sample in family.samples
            if sample.name == f"tokenyard_{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"no {name} {labels}"
        return sum(found)

    @property
    def counters(self):
        rising = (family for family in self.families if family.type != "gauge")
        return {(s.name, *s.labels.values()): s.value for f in rising for s in f.samples}


@pytest.fixture
def lines(caplog):
    """The request log so far, in this process."""
    caplog.set_level(logging.INFO, "tokenyard.requests")
    return lambda: [json.loads(r.message) for r in caplog.records if r.name == "tokenyard.requests"]


@pytest.fixture(scope="module")
def collector():
    """Takes OTLP over HTTP, as a real collector does."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    http.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as http:
        http.spans, http.url = [], f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever).start()
        yield http
        http.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
