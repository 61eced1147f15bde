"""A request's span. It says what the request log does, under OpenTelemetry's names if any."""

from opentelemetry.trace import Span, StatusCode

from router.telemetry.request_log import Json, present

_STANDARD = {
    "method": "http.request.method",
    "path": "url.path",
    "route": "http.route",
    "status": "http.response.status_code",
    "client": "client.address",
    "user": "user.id",
    "response_id": "gen_ai.response.id",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
    "finish_reasons": "gen_ai.response.finish_reasons",
}


def end_span(span: Span, entry: Json, route: str | None) -> None:
    fields = present(entry | {"route": route, "time": None, "options": None})
    span.set_attributes({_STANDARD.get(k, f"tokenyard.{k}"): v for k, v in fields.items()})
    span.set_attributes({f"tokenyard.options.{k}": v for k, v in entry["options"].items()})
    if route:
        span.update_name(f"{entry['method']} {route}")
    if entry["outcome"] == "failed":
        span.set_attribute("error.type", entry["reason"])
        span.set_status(StatusCode.ERROR, entry.get("error"))
    span.end()
