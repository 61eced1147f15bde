"""The engine's part of a trace."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from opentelemetry.trace import SpanKind, StatusCode

from cluster.protocol.engine import Origin, Request, TokenBatch
from cluster.tracing import Trace


async def traced(
    batches: AsyncGenerator[TokenBatch, None], trace: Trace, request: Request, origin: Origin
) -> AsyncGenerator[TokenBatch, None]:
    """The same batches, under a span that is split at the first token."""
    span = trace.start("replica", "embed" if request.embed else "generate", SpanKind.SERVER)
    inside = trace.below(span)
    phase, tokens, cached, finish = inside.start("replica", "prefill"), 0, 0, "cancelled"
    try:
        async with aclosing(batches):
            async for batch in batches:
                if batch.ids and not tokens:
                    phase.end()
                    phase, cached = inside.start("replica", "decode"), batch.cached_tokens
                tokens += len(batch.ids)
                finish = batch.finish.value if batch.finish else finish
                yield batch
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
                "tokenyard.prompt_tokens": len(request.prompt),
                "tokenyard.cached_tokens": cached,
                "tokenyard.resumed_tokens": len(request.generated),
                "tokenyard.generated_tokens": tokens,
                "tokenyard.finish": finish,
            }
        )
        span.end()
