import asyncio

import pytest

from cluster.errors import UnavailableError
from cluster.protocol.engine import GenerateRequest, Load
from cluster.protocol.replica import Origin
from tests.scripted import ScriptedEngine
from worker.supervision import CoalescePolicy, Supervised


async def test_a_stream_that_waits_for_its_adapter_is_no_hang():
    engine = ScriptedEngine()
    engine.hangs_after, engine.load = 0, lambda: Load(0, 0.0, preparing=1)
    supervised = Supervised(engine, Origin("pool", "replica"), CoalescePolicy(), stall_timeout_s=0)
    batches = supervised.run(GenerateRequest("id", (1,), 1))
    reading = asyncio.ensure_future(anext(batches))
    await asyncio.sleep(0)
    await supervised.check_health()
    engine.load = lambda: Load(0, 0.0)
    with pytest.raises(UnavailableError, match="computed nothing"):
        await reading


async def test_a_reader_that_stops_reading_is_no_hang():
    supervised = Supervised(
        ScriptedEngine(), Origin("pool", "replica"), CoalescePolicy(), stall_timeout_s=0
    )
    batches = supervised.run(GenerateRequest("id", (1,), 3))
    await anext(batches)
    await supervised.check_health()
    await supervised.check_health()  # No step since the last.
    assert [id async for batch in batches for id in batch.output.ids] == [1001, 1002]
