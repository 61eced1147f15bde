"""An entry of the request log. It holds no prompt and no answer unless asked to."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from cluster.errors import ContextLengthError, TokenyardError
from router.context.request import RequestContext, bounded
from router.formats.events import Content, Reasoning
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


def log_entry(context: RequestContext) -> Json:
    outcome, reason = context.outcome
    origin, usage = context.origins[0] if context.origins else None, context.usage
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "tenant": context.tenant or None,
        "key": context.key_name,
        "user": context.user,
        "client": context.client,
        "response_id": context.response_id,
        "model": context.model or context.asked_model,
        "adapter": context.adapter,
        "pool": origin and origin.pool,
        "replica": origin and origin.replica,
        "replicas": [each.replica for each in context.origins],
        "stream": context.streamed,
        "options": context.options or {},
        "prompt_tokens": _refused_tokens(context) if outcome == "refused" else usage.prompt,
        "cached_tokens": usage.cached,
        "generated_tokens": usage.completion,
        "reasoning_tokens": usage.reasoning,
        "router_s": _rounded(context.router_s),
        "queue_s": _rounded(context.queue_s),
        "first_token_s": _rounded(context.first_token_s),
        "total_s": _rounded(context.elapsed_s),
        "failovers": context.failovers,
        "pauses": context.pauses,
        "tool_calls": context.tool_calls,
        "broken_tool_calls": context.broken_tool_calls,
        "finish_reasons": context.finishes,
        "status": context.status,
        "outcome": outcome,
        "reason": reason,
        "param": bounded(getattr(context.error, "param", None)),
    }
    # A refusal may quote the request. A failure's message is the server's own.
    if outcome == "failed" and isinstance(context.error, TokenyardError):
        entry["error"] = str(context.error)
    return entry


def texts_of(context: RequestContext) -> Json:
    error = {"error": str(context.error)} if context.error else {}
    return {"prompts": context.prompts, "answers": context.answers} | error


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


def _refused_tokens(context: RequestContext) -> int | None:
    if isinstance(context.error, ContextLengthError) and context.error.tokens:
        return context.error.tokens
    return context.usage.prompt or context.prompt_tokens


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 5)
