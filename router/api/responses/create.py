"""The life of a response: gather its conversation, generate, and store it before it is told."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from starlette.responses import Response

from cluster.config.schema import Config
from router.api.common.respond import json_response, respond
from router.api.common.sse import EventStream, named_event
from router.api.memory import Lease
from router.api.responses.background import Background, follow
from router.api.responses.errors import failure
from router.api.responses.history import History
from router.api.responses.items import ItemReference
from router.api.responses.output import Output, closing_events
from router.api.responses.request import ResponseRequest
from router.pipelines.abort import AbortHandle
from router.pipelines.request_group import RequestGroup
from router.service import Service
from router.store.backend import StoreError
from router.store.tenant_responses import Json, TenantResponses
from router.tenants.caller import Caller


async def create(
    service: Service, caller: Caller, body: ResponseRequest, memory: Lease
) -> Response:
    served = await service.registry.open(body.model, caller.key)
    responses = await service.responses(caller) if body.store else None
    earlier, items = await _gather(service, caller, body, memory)
    task, run, model = (
        await asyncio.to_thread(body.task, earlier + items),
        AbortHandle(),
        served.model,
    )
    settings = body.settings(served.name, model.metadata.sampling_defaults)
    output = Output(settings, with_events=body.stream)
    async with AsyncExitStack() as reservation:
        if responses:
            await reservation.enter_async_context(responses.reserved(output.response, items))
        start = service.generate(served, caller, task, run)
        if body.background and responses:
            queued = output.response
            work = await Background(responses, output, run).start(start, items)
            service.outlive_request(work)
            memory.keep_for(work)
            if body.stream:
                return EventStream(follow(responses, queued), AsyncExitStack(), {})
            return json_response(queued)
        reply = _Reply(output, run, responses, items)
        start = _within(reservation.pop_all(), start)
        return await respond(start, reply.streamed if body.stream else reply.whole)


@asynccontextmanager
async def _within(
    resources: AsyncExitStack, start: AbstractAsyncContextManager[RequestGroup]
) -> AsyncIterator[RequestGroup]:
    async with resources, start as generation:
        yield generation


def why_missing(config: Config) -> str:
    days = config.responses.retention_days
    return f"It may have been deleted, made with store off, or left unused for {days:g} days."


async def _gather(
    service: Service, caller: Caller, body: ResponseRequest, memory: Lease
) -> tuple[list[Json], list[Json]]:
    """The items of earlier turns, and this request's own."""
    history = History(lambda: service.responses(caller), why_missing(service.config), memory)
    previous = body.previous_response_id
    earlier = [] if previous is None else await history.through(previous)
    items = [
        await history.item(item.id) if isinstance(item, ItemReference) else item.stored()
        for item in body.input
    ]
    return earlier, _with_distinct_ids(items)


def _with_distinct_ids(items: list[Json]) -> list[Json]:
    """Ids are the cursors of `input_items`, and some clients give every item the same one."""
    seen: set[str] = set()
    distinct = []
    for item in items:
        if item["id"] in seen:
            item = item | {"id": f"item_{secrets.token_hex(12)}"}
        seen.add(item["id"])
        distinct.append(item)
    return distinct


@dataclass(frozen=True, slots=True)
class _Reply:
    """A response whose client waits for it."""

    output: Output
    run: AbortHandle
    responses: TenantResponses | None
    items: list[Json]

    async def whole(self, generation: RequestGroup) -> Json:
        async for delta in generation:
            self.output.read(delta)
        self.output.finish(generation.usage, cancelled=self.run.cut)
        await self._save()
        return self.output.response

    async def streamed(self, generation: RequestGroup) -> AsyncIterator[bytes]:
        output = self.output
        output.start()
        try:
            async for delta in generation:
                output.read(delta)
                if events := output.take_events():
                    yield b"".join(map(named_event, events))
            output.finish(generation.usage, cancelled=self.run.cut)
        except Exception as error:
            output.fail(failure(error), generation.usage)
        try:
            await self._save()
        except StoreError as error:
            output.fail(output.response["error"] or failure(error))
        events = output.take_events() + closing_events(output.response, output.event_count)
        yield b"".join(map(named_event, events))

    async def _save(self) -> None:
        if self.responses:
            await self.responses.save(self.output.response, self.items)
