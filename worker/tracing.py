"""The engine's part of a trace."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from opentelemetry.trace import SpanKind, StatusCode

from cluster.protocol.engine import EngineRequest, GenerateRequest, PoolingOutput, TokenBatch
from cluster.protocol.replica import Origin, ReplicaMessage, ReplicaOutput
from cluster.tracing import Trace


async def traced(
    messages: AsyncGenerator[ReplicaMessage, None],
    trace: Trace,
    request: EngineRequest,
    origin: Origin,
) -> AsyncGenerator[ReplicaMessage, None]:
    """The same messages, under a span that is split at the first token."""
    span = trace.start("replica", request.task.value, SpanKind.SERVER)
    inside = trace.below(span)
    phase, tokens, cached, finish = inside.start("replica", "prefill"), 0, 0, "cancelled"
    resumed = len(request.generated) if isinstance(request, GenerateRequest) else 0
    try:
        async with aclosing(messages):
            async for message in messages:
                match message:
                    case ReplicaOutput(TokenBatch() as batch):
                        if batch.ids and not tokens:
                            phase.end()
                            phase, cached = inside.start("replica", "decode"), batch.cached_tokens
                        tokens += len(batch.ids)
                        finish = batch.finish.value if batch.finish else finish
                    case ReplicaOutput(PoolingOutput()):
                        finish = "stop"
                yield message
    except Exception as error:
        finish = "error"
        span.set_status(StatusCode.ERROR, str(error))
        raise
    finally:
        phase.end()
        span.set_attributes(
            {
                "tokenyard.pool": origin.pool,
                "tokenyard.replica": origin.replica,
                "tokenyard.prompt_tokens": request.prompt_tokens,
                "tokenyard.cached_tokens": cached,
                "tokenyard.resumed_tokens": resumed,
                "tokenyard.generated_tokens": tokens,
                "tokenyard.finish": finish,
            }
        )
        span.end()
