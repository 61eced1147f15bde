"""The handlers of /api/chat and /api/generate."""

import asyncio

from starlette.responses import Response

from cluster.errors import ContextLengthError
from router.api.common.respond import json_response, respond
from router.api.ollama.loading import load
from router.api.ollama.models import name_of
from router.api.ollama.reply import ChatFormatter, Formatter, GenerateFormatter
from router.api.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from router.context.request import RequestContext
from router.inference import Inference
from router.types.request import Prompt

_Request = OllamaChatRequest | OllamaGenerateRequest


async def create_answer(inference: Inference, context: RequestContext, body: _Request) -> Response:
    served = await inference.models.open(context, name_of(inference.models, context, body.model))
    name = body.model or served.name  # Ollama gives back the name as it was sent.
    if body.is_empty:
        await load(inference, context, served, body)
        return json_response(_formatter(body, name).loaded())
    # Unpacking a long `context` must not stall the router's streams.
    task = await asyncio.to_thread(body.task, served.model)
    formatter = _formatter(body, name, task.prompts[0])
    start = inference.generate(context, served, task)
    try:
        if body.stream:
            return await respond(start, formatter.lines, formatter.stream)
        return await respond(start, formatter.whole)
    except ContextLengthError as error:
        if not task.context_length:
            raise
        note = f"options.num_ctx limits this request to {task.context_length} tokens."
        raise ContextLengthError(f"{error} {note}", error.param) from None


def _formatter(body: _Request, name: str, prompt: Prompt = "") -> Formatter:
    if isinstance(body, OllamaChatRequest):
        return ChatFormatter(name)
    return GenerateFormatter(name, prompt)
