"""What is known of one request. Each stage finds it with `current_record` and adds its part."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from cluster import errors
from cluster.control import metric_definitions
from cluster.protocol.engine import Origin
from cluster.tracing import Trace
from router.telemetry.metrics import MetricsRegistry
from router.types.response import Usage

Outcome = Literal["ok", "cancelled", "refused", "failed"]

# The first class that matches counts.
_REASONS: tuple[tuple[type[Exception], Outcome, str], ...] = (
    (errors.UnknownKeyError, "refused", "unknown_key"),
    (errors.ForbiddenError, "refused", "forbidden"),
    (errors.UnknownModelError, "refused", "unknown_model"),
    (errors.BodyTooLargeError, "refused", "too_large"),
    (errors.ContextLengthError, "refused", "context_length"),
    (errors.RequestError, "refused", "invalid"),
    (errors.RateLimitError, "refused", "rate_limit"),
    (errors.OverloadedError, "refused", "overloaded"),
    (errors.UnavailableError, "failed", "unavailable"),
    (errors.TokenyardError, "failed", "engine"),
)


@dataclass(slots=True, eq=False)
class Record:
    """Times are in seconds from the request's arrival."""

    metrics: MetricsRegistry = field(default_factory=MetricsRegistry)
    on_end: Callable[["Record"], None] = lambda _: None
    trace: Trace | None = None
    keeps_text: bool = False
    arrived: float = field(default_factory=time.monotonic)

    # Labels of metrics, so these two never hold a name that only the client knows.
    tenant: str = ""
    model: str = ""
    adapter: str | None = None
    options: dict[str, Any] | None = None  # Set for every request that needs an engine.
    streamed: bool = False
    origins: list[Origin] = field(default_factory=list)

    queue_s: float = 0.0
    admitted_s: float | None = None
    first_token_s: float | None = None
    usage: Usage | None = None
    finishes: list[str] = field(default_factory=list)
    failovers: int = 0
    tool_calls: int = 0
    broken_tool_calls: int = 0
    prompts: list[str] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)

    status: int | None = None  # Of the HTTP reply, once that has begun.
    error: Exception | None = None
    unfinished: bool = False  # Whether an engine's work for it has begun and not ended.
    stopped: bool = False
    _holds: int = 0

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def router_s(self) -> float | None:
        return None if self.admitted_s is None else self.admitted_s - self.queue_s

    @property
    def outcome(self) -> tuple[Outcome, str | None]:
        """With its reason, unless it is ok."""
        if self.stopped:
            return "cancelled", "stopped"
        if self.error is None:
            left = self.unfinished or self.status is None
            return ("cancelled", "disconnected") if left else ("ok", None)
        for kind, outcome, reason in _REASONS:
            if isinstance(self.error, kind):
                return outcome, reason
        if self.status in (404, 405):
            return "refused", "not_found"
        return "failed", "internal"

    @contextmanager
    def held(self) -> Iterator[None]:
        """The request ends with its last holder: a background response outlives its connection."""
        self._holds += 1
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise
        finally:
            self._holds -= 1
            if not self._holds:
                self.on_end(self)

    def fail(self, error: Exception) -> None:
        """The first error counts, as an API may go on to word it as another."""
        self.error = self.error or error

    @contextmanager
    def queueing(self, *, to_run: bool) -> Iterator[None]:
        """Time a wait: for a slot `to_run` in, or only for a pool to wake."""
        began, span = self.elapsed_s, self.trace.start("router", "queue") if self.trace else None
        try:
            yield
        finally:
            if span:
                span.end()
            if self.admitted_s is None:  # Later sequences delay no first token.
                ended = self.elapsed_s
                self.queue_s += ended - began
                self.admitted_s = ended if to_run else None

    def failed_over(self) -> None:
        self.failovers += 1
        self.metrics.add(metric_definitions.FAILOVERS, 1, self.model)

    def heard_from(self, origin: Origin) -> None:
        if origin not in self.origins:
            self.origins.append(origin)

    def answered(self) -> None:
        """The first token has come, or an embedding's vectors."""
        if self.admitted_s is not None:
            self.metrics.observe(metric_definitions.QUEUE, self.queue_s, self.model)
            self.metrics.observe(
                metric_definitions.ROUTER, self.admitted_s - self.queue_s, self.model
            )


class Meter:
    """Counts one sequence's tokens as they come. It runs for every batch, so it only adds."""

    __slots__ = ("_gaps", "_generated", "_last", "_record", "_tokens")

    def __init__(self, record: Record) -> None:
        self._record = record
        self._generated = record.metrics.cell(
            metric_definitions.GENERATED_TOKENS, record.model, record.tenant
        )
        self._gaps = record.metrics.cell(metric_definitions.BETWEEN_TOKENS, record.model)
        self._tokens = 0
        self._last = 0.0

    def advance_to(self, tokens: int) -> None:
        now, new = time.monotonic(), tokens - self._tokens
        self._generated[0] += new
        if not self._tokens:
            self._begin(now)
        elif new:
            # The tokens of a batch share its wait evenly.
            self._gaps[
                bisect_left(metric_definitions.BETWEEN_TOKENS.buckets, (now - self._last) / new)
            ] += new
            self._gaps[-1] += now - self._last
        self._tokens, self._last = tokens, now

    def _begin(self, now: float) -> None:
        record = self._record
        if record.first_token_s is None and record.origins:  # A stop, too, ends in a batch.
            record.first_token_s = now - record.arrived
            record.metrics.observe(
                metric_definitions.FIRST_TOKEN, record.first_token_s, record.model
            )
            record.answered()


CURRENT: ContextVar[Record] = ContextVar("record")


def current_record() -> Record:
    """Outside a request, one that goes nowhere."""
    return CURRENT.get(None) or Record()
