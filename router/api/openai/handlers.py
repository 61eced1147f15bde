"""Chat completions and completions. A handler needs a context and a body, and no connection."""

from starlette.responses import Response

from router.api.common.chat_reply import ChatFormatter
from router.api.common.chat_request import ChatRequest
from router.api.common.reply import ResponseFormatter, streamed_reply, whole_reply
from router.api.common.respond import respond
from router.api.openai.completions import CompletionFormatter, CompletionRequest
from router.context.request import RequestContext
from router.inference import Inference
from router.models.registry import Served


async def create_chat_completion(
    inference: Inference, context: RequestContext, body: ChatRequest
) -> Response:
    served = await inference.models.open(context, body.model)
    formatter = ChatFormatter(body, served.model.config.reasoning_field)
    return await _answer(inference, context, served, body, formatter)


async def create_completion(
    inference: Inference, context: RequestContext, body: CompletionRequest
) -> Response:
    served = await inference.models.open(context, body.model)
    return await _answer(inference, context, served, body, CompletionFormatter(body))


async def _answer(
    inference: Inference,
    context: RequestContext,
    served: Served,
    body: ChatRequest | CompletionRequest,
    formatter: ResponseFormatter,
) -> Response:
    name, start = served.name, inference.generate(context, served, body.task())
    if body.stream:
        with_usage = body.stream_options.include_usage
        return await respond(start, lambda g: streamed_reply(g, formatter, name, with_usage))
    return await respond(start, lambda g: whole_reply(g, formatter, name))
