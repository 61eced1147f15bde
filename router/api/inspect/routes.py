"""The route /v1/inspect."""

from fastapi import APIRouter, Request, Response

from cluster.errors import ForbiddenError
from router.api.access import caller_of
from router.api.common.body import parse_body
from router.api.common.respond import origin_headers, respond
from router.api.inspect import shapes
from router.api.inspect.reply import InspectReply
from router.api.inspect.request import InspectRequest
from router.api.openapi import documented
from router.pipelines.request_group import RequestGroup
from router.service import Service


def routes(service: Service) -> APIRouter:
    api = APIRouter(prefix="/v1")

    @api.post("/inspect")
    @documented(body=InspectRequest, reply=shapes.Inspected, event=shapes.InspectEvent)
    async def inspect(request: Request) -> Response:
        caller = caller_of(request)
        if not caller.key.inspect:
            raise ForbiddenError("This API key may not inspect: it needs inspect: true.")
        body = parse_body(await request.body(), InspectRequest)
        served = await service.registry.open(body.model, caller.key)
        task = body.inspection_task(service.config.limits.max_inspection_bytes)
        start = service.generate(served, caller, task)
        tokenizer, targets = served.model.tokenizer, len(body.targets) - len(task.lead_in)

        def reply(generation: RequestGroup) -> InspectReply:
            return InspectReply(generation, served.name, tokenizer, body.outputs, targets)

        if body.stream:
            return await respond(start, lambda generation: reply(generation).events())
        async with start as generation:
            whole = await reply(generation).whole()
        return Response(whole, headers=origin_headers(generation), media_type="application/json")

    return api
