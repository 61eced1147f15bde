"""Tasks that nobody awaits, and whose errors would therefore go unseen."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

logger = logging.getLogger(__name__)

# The event loop holds a task only weakly.
_tasks: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Run `work` once, and log its error if it fails."""
    task = asyncio.create_task(work, name=name)
    _tasks.add(task)
    task.add_done_callback(_finish)
    return task


def supervise(
    loop: Callable[[], Awaitable[None]], name: str, *, restart_after_s: float = 1.0
) -> asyncio.Task[None]:
    """Run `loop()` until it returns or is cancelled. An error is logged, and restarts it."""

    async def run() -> None:
        logged = None
        while True:
            try:
                return await loop()
            except Exception as error:
                if repr(error) != logged:  # A lasting fault must not fill the disk.
                    logger.exception("The task %r failed, and starts again.", name)
                logged = repr(error)
            await asyncio.sleep(restart_after_s)

    return spawn(run(), name)


def _finish(task: asyncio.Task[None]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("The task %r failed.", task.get_name(), exc_info=error)
