"""One router's state, which every API works through."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from cluster.config.schema import Config
from cluster.control import metric_definitions
from cluster.control.metrics_aggregator import (
    ClusterMetrics,
    MetricsUpdate,
    Samples,
    Series,
    Snapshot,
)
from cluster.control.peer_sync import Heartbeat, PeerState
from cluster.protocol.engine import EngineInfo
from router.fleet.failover import Failover
from router.models.registry import Connect, ModelRegistry, Served
from router.pipelines import generate
from router.pipelines.abort import AbortableEngine, AbortHandle, InflightRequests
from router.pipelines.embed import Embeddings, Input, embed
from router.pipelines.request_group import RequestGroup
from router.store.store import Store
from router.store.tenant_responses import TenantResponses
from router.telemetry.counting import open_series
from router.telemetry.metrics import MetricsRegistry
from router.telemetry.record import Record, current_record
from router.telemetry.request_log import options_of, present, spelled
from router.tenants.caller import Caller
from router.tenants.keyring import Keyring
from router.tenants.keys import ANYONE
from router.tenants.rates import Rates
from router.types.request import Task
from router.types.response import Usage

ReadLedger = Callable[[MetricsUpdate], Awaitable[ClusterMetrics]]
Result = TypeVar("Result")


class Service:
    """It takes requests once it has been configured."""

    def __init__(
        self, name: str, connect: Connect, read_aggregator: ReadLedger | None = None
    ) -> None:
        """Without a ledger to read, its metrics are those of this router alone."""
        self.name = name
        self.registry = ModelRegistry(connect)
        self.keys = Keyring()
        self.metrics = MetricsRegistry()
        self._read_aggregator = read_aggregator
        self._rates = Rates()
        self._running = InflightRequests()
        self._store = Store()
        self._background: set[asyncio.Task[None]] = set()

    def configure(self, config: Config) -> None:
        self.config = config
        self.keys.configure(config)
        self.registry.configure(config)
        for model in config.models:
            open_series(self.metrics, model.name, None if config.has_keys else ANYONE.tenant)

    def generate(
        self, served: Served, caller: Caller, task: Task, run: AbortHandle | None = None
    ) -> AbstractAsyncContextManager[RequestGroup]:
        caller = caller.salted(task.cache_salt)
        record = self._note(served, caller, options_of(task))
        served.model.check_generates()
        engine = self._admit(served, caller)
        run = run or AbortHandle()
        start = generate.generate(
            served.model, AbortableEngine(engine, run), task, self.config.media, caller.cache_salt
        )
        return self._running_as(served, caller, run, record, start)

    async def embed(
        self, served: Served, caller: Caller, inputs: Sequence[Input], dimensions: int | None
    ) -> Embeddings:
        options = present({"inputs": len(inputs), "dimensions": dimensions})
        record = self._note(served, caller, options)
        work = partial(embed, served.model, self._admit(served, caller), inputs, dimensions)
        result = await self._unless_revoked(caller, work)
        record.usage, record.unfinished = Usage(result.tokens, 0, 0, 0), False
        record.answered()
        if result.origin:
            record.heard_from(result.origin)
        if record.keeps_text:
            tokenizer = served.model.tokenizer
            record.prompts = [i if isinstance(i, str) else spelled(tokenizer, i) for i in inputs]
        return result

    async def info(self, served: Served, caller: Caller) -> EngineInfo:
        """What the model's pools can do. It spends no rate, but wakes a model that never ran."""
        engine = Failover(served.admission, caller, lambda _: None, by_prefix=False)
        return await self._unless_revoked(caller, engine.info)

    async def _unless_revoked(
        self, caller: Caller, work: Callable[[], Awaitable[Result]]
    ) -> Result:
        run = AbortHandle()
        with self.keys.on_revocation(caller.key, run.fail):
            return await run.complete(work)

    def _note(self, served: Served, caller: Caller, options: dict[str, Any]) -> Record:
        record = current_record()
        record.model, record.tenant = served.model.config.name, caller.key.tenant
        record.adapter = served.name if served.adapter else None
        record.options = options | present({"priority": caller.priority or None})
        record.unfinished = True
        open_series(self.metrics, record.model, record.tenant)
        return record

    def _admit(self, served: Served, caller: Caller) -> Failover:
        spend = partial(self._rates.spend_tokens, caller.key)
        by_prefix = served.model.config.routing == "prefix"
        engine = Failover(served.admission, caller, spend, by_prefix, served.adapter)
        self._rates.admit(caller.key)
        return engine

    async def stop(self, caller: Caller, request_id: str) -> bool:
        """Stop a request of the caller's tenant, and say whether any router was running it."""
        target = caller.key.tenant, request_id
        routers = self.config.routers
        return await self._running.stop(target, expect_peers=bool(routers and routers.max > 1))

    async def responses(self, caller: Caller) -> TenantResponses:
        """The stored responses of the caller's tenant."""
        self.keys.check(caller.key)
        return await self._store.open(self.config.responses, caller.key.tenant)

    def outlive_request(self, work: asyncio.Task[None]) -> None:
        self._background.add(work)
        work.add_done_callback(self._background.discard)

    async def close(self) -> None:
        """Wait for background responses to end."""
        while self._background:
            await asyncio.wait(self._background)
        self.keys.close()
        await self._store.close()

    def report(self) -> Heartbeat:
        demand = {
            (name, pool): count
            for name, served in self.registry.served()
            for pool, count in served.admission.demand().items()
            if count
        }
        running = self._running
        return Heartbeat(
            self.name, demand, self._rates.take_report(), running.orders, running.answers
        )

    def hear(self, report: Heartbeat, peers: PeerState) -> None:
        """Take in the coordinator's answer to a report."""
        self._rates.settle(report.spent, peers.spent, len(peers.demands))
        self._running.hear(report, peers)
        for name, served in self.registry.served():
            for pool, balancer in served.admission.pools.items():
                balancer.other_demands = [demand.get((name, pool), 0) for demand in peers.demands]
            served.admission.dispatch()

    def update(self) -> MetricsUpdate:
        return self.metrics.update(self.name, self._gauges())

    async def read_metrics(self) -> ClusterMetrics:
        if self._read_aggregator is None:
            return ClusterMetrics(
                Snapshot(routers={self.name: self.metrics.samples()}), self._gauges(), {}
            )
        reading = await self._read_aggregator(self.update())
        self.metrics.keep(reading.snapshot)
        return reading

    def _gauges(self) -> Samples:
        gauges: dict[Series, tuple[float, ...]] = {}
        for name, served in self.registry.served():
            gauges[metric_definitions.WAITING.name, name] = (served.admission.waiting,)
            for pool in served.admission.pools:
                gauges[metric_definitions.RUNNING.name, name, pool] = (
                    served.admission.running_on(pool),
                )
        return gauges

    @asynccontextmanager
    async def _running_as(
        self,
        served: Served,
        caller: Caller,
        run: AbortHandle,
        record: Record,
        start: AbstractAsyncContextManager[RequestGroup],
    ) -> AsyncIterator[RequestGroup]:
        with (
            record.held(),
            self.keys.on_revocation(caller.key, run.fail),
            self._running.listed((caller.key.tenant, caller.request_id or ""), run),
        ):
            try:
                async with start as generation:
                    try:
                        yield generation
                    finally:
                        generation.sum_up(served.model.tokenizer)
            finally:
                record.stopped = run.cut
