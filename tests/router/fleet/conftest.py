import asyncio

from cluster.config.schema import Limits
from cluster.protocol.engine import Request
from router.fleet.admission import Admission
from router.fleet.balancer import PoolBalancer
from router.fleet.failover import Failover
from router.tenants.caller import Caller
from router.tenants.keys import Key


class Fleet:
    """One router's view of a model."""

    def __init__(self, *pools, vocabulary="scripted", by_prefix=True, **limits):
        balancer = {pool.name: PoolBalancer(pool, "lineage", vocabulary) for pool in pools}
        self.admission = Admission("chat", balancer, Limits.model_construct(**limits))
        self.spent = []
        self.by_prefix = by_prefix

    def engine(self, tenant="default", pool=None, **key):
        caller = Caller(Key(key="secret", tenant=tenant, **key), pool=pool)
        return Failover(self.admission, caller, self.spent.append, self.by_prefix)

    async def batches(self, request=None, **caller):
        return [b async for b in self.engine(**caller).generate(request or asking())]

    def start(self, request=None, **caller):
        return asyncio.create_task(self.batches(request, **caller))


def asking(max_tokens=10, prompt=(1, 2, 3), **fields):
    return Request("id", tuple(prompt), max_tokens, **fields)


def ids_of(batches):
    return [token for batch in batches for token in batch.ids]
