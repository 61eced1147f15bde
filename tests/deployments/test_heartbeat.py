"""A router's reports to the coordinator."""

import asyncio
from types import SimpleNamespace

from deployments.serve import router


async def test_the_heartbeat_outlives_an_unexpected_error(monkeypatch):
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="router-1"))
    faults, heard = [ValueError("in the look-up"), KeyError("in a report")], asyncio.Event()

    def find_coordinator():
        if len(faults) == 2:
            raise faults.pop(0)
        return "coordinator"

    async def exchange(self, coordinator):
        if faults:
            raise faults.pop(0)
        heard.set()
        return SimpleNamespace(demands=())

    monkeypatch.setattr(router.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(router, "log_with_serve", lambda: None)
    monkeypatch.setattr(router, "keep_request_log", lambda _: None)
    monkeypatch.setattr(router, "find_coordinator", find_coordinator)
    monkeypatch.setattr(router.RouterDeployment, "_exchange", exchange)
    deployment = object.__new__(router.RouterDeployment)
    await deployment.__init__()
    await asyncio.wait_for(heard.wait(), 30)
    deployment._reporting.cancel()
    deployment.__class__ = type("Ended", (), {})  # Its `__del__` is for Serve to await.
    assert not faults
