"""The route /v1/inspect."""

from fastapi import APIRouter, Request, Response

from cluster.errors import ForbiddenError
from router.api.common.body import read_body
from router.api.common.respond import reply_headers, respond
from router.api.inspect import shapes
from router.api.inspect.reply import InspectReply
from router.api.inspect.request import InspectRequest
from router.api.openapi import documented
from router.api.scope import context_of
from router.context.request import RequestContext
from router.inference import Inference
from router.pipelines.request_group import RequestGroup


def routes(inference: Inference) -> APIRouter:
    api = APIRouter(prefix="/v1")

    @api.post("/inspect")
    @documented(body=InspectRequest, reply=shapes.Inspected, event=shapes.InspectEvent)
    async def inspect(request: Request) -> Response:
        body = await read_body(request, InspectRequest)
        return await create_inspection(inference, context_of(request), body)

    return api


async def create_inspection(
    inference: Inference, context: RequestContext, body: InspectRequest
) -> Response:
    if not context.caller.key.inspect:
        raise ForbiddenError("This API key may not inspect: it needs inspect: true.")
    served = await inference.models.open(context, body.model)
    task = body.inspection_task(inference.limits.max_inspection_bytes)
    start = inference.generate(context, served, task)
    tokenizer, targets = served.model.tokenizer, len(body.targets) - len(task.lead_in)

    def reply(generation: RequestGroup) -> InspectReply:
        return InspectReply(generation, served.name, tokenizer, body.outputs, targets)

    if body.stream:
        return await respond(start, lambda generation: reply(generation).events())
    async with start as generation:
        whole = await reply(generation).whole()
    return Response(whole, headers=reply_headers(generation), media_type="application/json")
