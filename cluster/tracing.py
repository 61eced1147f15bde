"""OpenTelemetry spans, which routers and replicas each send to the collector themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self
from urllib.parse import urlsplit

from opentelemetry.trace import Span, SpanKind, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Role = Literal["router", "replica"]

_W3C = TraceContextTextMapPropagator()
_providers: dict[tuple[str, Role], "TracerProvider"] = {}


@dataclass(frozen=True, slots=True)
class Trace:
    """A place in a trace. It travels to the replica, which so needs no settings of its own."""

    endpoint: str
    parent: Mapping[str, str]  # The headers `traceparent` and `tracestate`, if there is a parent.

    def start(self, role: Role, name: str, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        if (self.endpoint, role) not in _providers:
            _providers[self.endpoint, role] = _provider(self.endpoint, role)
        tracer = _providers[self.endpoint, role].get_tracer("tokenyard")
        return tracer.start_span(name, _W3C.extract(self.parent), kind)

    def below(self, span: Span) -> Self:
        parent: dict[str, str] = {}
        _W3C.inject(parent, set_span_in_context(span))
        return replace(self, parent=parent)


def flush_spans() -> None:
    """Send what is left. Ray ends a process without running its exit handlers."""
    while _providers:
        _providers.popitem()[1].shutdown()


def _provider(endpoint: str, role: Role) -> "TracerProvider":
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    url = urlsplit(endpoint)
    if not url.path.endswith("/traces"):
        url = url._replace(path=f"{url.path.rstrip('/')}/v1/traces")
    provider = TracerProvider(resource=Resource.create({"service.name": f"tokenyard-{role}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url.geturl())))
    return provider
