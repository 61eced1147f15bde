import asyncio

from cluster.background import spawn, supervise


async def test_a_loop_that_fails_starts_again_and_each_new_error_is_logged(caplog):
    errors = [KeyError("a"), KeyError("a"), ValueError("b")]

    async def loop():
        if errors:
            raise errors.pop(0)

    await supervise(loop, "heartbeat", restart_after_s=0)
    assert not errors
    assert [type(record.exc_info[1]) for record in caplog.records] == [KeyError, ValueError]
    assert "heartbeat" in caplog.text


async def test_cancelling_ends_a_loop_without_a_word(caplog):
    task = supervise(asyncio.Event().wait, "idle")
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert not caplog.records


async def test_the_error_of_a_task_that_runs_once_is_logged(caplog):
    async def work():
        raise OSError("disk")

    await asyncio.wait([spawn(work(), "wake")])
    (record,) = caplog.records
    assert ("wake" in record.message, str(record.exc_info[1])) == (True, "disk")
