"""The request log's line. It holds no text of the client's or the model's unless asked to."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from cluster.errors import TokenyardError
from router.formats.events import Content, Reasoning
from router.telemetry.record import Record
from router.tokenizer import Tokenizer
from router.types.conversation import Conversation
from router.types.request import Task
from router.types.response import Delta, Part, calls_of, text_of

Json = dict[str, Any]


def options_of(task: Task) -> Json:
    """Those that the client set. Of those that hold text, only how many there are, or the kind."""
    chats = [prompt for prompt in task.prompts if isinstance(prompt, Conversation)]
    tools = sum(len(chat.tools) for chat in chats)
    exact = {"max_tokens": task.max_tokens, "seed": task.seed, "logprobs": task.logprobs}
    if_any = {
        "prompts": len(task.prompts) > 1 and len(task.prompts),
        "n": task.n > 1 and task.n,
        "best_of": task.best_of,
        "stops": len(task.stop),
        "logit_biases": len(task.logit_bias),
        "tools": tools,
        "tool_choice": tools and task.tool_choice.mode,
        "constraint": task.constraint and task.constraint.kind,
        "ignore_eos": task.ignore_eos,
        "echo": task.echo,
        "confidence": task.confidence,
        "media": sum(len(message.media) for chat in chats for message in chat.messages),
        "inspect": task.inspection and sorted(task.inspection.outputs),
    }
    return {**task.sampling, **present(exact), **{k: v for k, v in if_any.items() if v}}


def line_of(record: Record) -> Json:
    outcome, reason = record.outcome
    origin, usage = record.origins[0] if record.origins else None, record.usage
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "tenant": record.tenant or None,
        "model": record.model or None,
        "adapter": record.adapter,
        "pool": origin and origin.pool,
        "replica": origin and origin.replica,
        "replicas": [each.replica for each in record.origins],
        "stream": record.streamed,
        "options": record.options or {},
        "prompt_tokens": usage.prompt if usage else 0,
        "cached_tokens": usage.cached if usage else 0,
        "generated_tokens": usage.completion if usage else 0,
        "reasoning_tokens": usage.reasoning if usage else 0,
        "router_s": _rounded(record.router_s),
        "queue_s": _rounded(record.queue_s),
        "first_token_s": _rounded(record.first_token_s),
        "total_s": _rounded(record.elapsed_s),
        "failovers": record.failovers,
        "tool_calls": record.tool_calls,
        "broken_tool_calls": record.broken_tool_calls,
        "finish_reasons": record.finishes,
        "status": record.status,
        "outcome": outcome,
        "reason": reason,
    }
    # A refusal may quote the request. A failure's message is the server's own.
    if outcome == "failed" and isinstance(record.error, TokenyardError):
        line["error"] = str(record.error)
    return line


def texts_of(record: Record) -> Json:
    error = {"error": str(record.error)} if record.error else {}
    return {"prompts": record.prompts, "answers": record.answers} | error


def spelled(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    return b"".join(map(tokenizer.bytes_of, ids)).decode(errors="replace")


def transcript(deltas: Iterable[Delta], choices: int) -> list[Json]:
    answers: list[list[Part]] = [[] for _ in range(choices)]
    for delta in deltas:
        answers[delta.choice] += delta.parts
    return [
        {
            "content": text_of(parts, Content),
            "reasoning": text_of(parts, Reasoning),
            "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in calls_of(parts)],
        }
        for parts in answers
    ]


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 5)
