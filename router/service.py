"""One router's state, which every API works through."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from cluster.board import Peers, Report
from cluster.config import Config
from router import pipeline
from router.catalog import Catalog, Connect, Served
from router.fleet.failover import Failover
from router.generation import Generation
from router.task import Task
from router.tenants.caller import Caller
from router.tenants.keys import ANYONE, Key, KeyFile
from router.tenants.rates import Rates


class Service:
    """It takes requests once it has been configured."""

    def __init__(self, name: str, connect: Connect) -> None:
        self.name = name
        self.catalog = Catalog(connect)
        self.key_file: KeyFile | None = None
        self._rates = Rates()

    def configure(self, config: Config) -> None:
        self.config = config
        self.catalog.configure(config)
        if config.keys_file is None:
            self.key_file = None
        elif self.key_file is None or self.key_file.path != Path(config.keys_file):
            self.key_file = KeyFile(Path(config.keys_file))

    def authenticate(self, secret: str | None) -> Key:
        return self.key_file.find(secret) if self.key_file else ANYONE

    def generate(
        self, served: Served, caller: Caller, task: Task
    ) -> AbstractAsyncContextManager[Generation]:
        spend = partial(self._rates.spend_tokens, caller.key)
        by_prefix = served.model.config.routing == "prefix"
        engine = Failover(served.admission, caller, spend, by_prefix)
        self._rates.admit(caller.key)
        return pipeline.generate(served.model, engine, task)

    def report(self) -> Report:
        demand = {
            (name, pool): count
            for name, served in self.catalog.served()
            for pool, count in served.admission.demand().items()
            if count
        }
        return Report(self.name, demand, self._rates.take_report())

    def hear(self, report: Report, peers: Peers) -> None:
        """Take in the coordinator's answer to a report."""
        self._rates.settle(report.spent, peers.spent, len(peers.demands))
        for name, served in self.catalog.served():
            for pool, seats in served.admission.pools.items():
                seats.other_demands = [demand.get((name, pool), 0) for demand in peers.demands]
            served.admission.dispatch()
