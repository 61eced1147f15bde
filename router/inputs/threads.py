"""Runs the work on a request's text off the event loop, with vast texts in threads of their own.

Serve gives a router five threads, and a few vast texts would hold them all for seconds.
"""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from router.types.conversation import Conversation
from router.types.request import Prompt

Result = TypeVar("Result")

VAST = 1_000_000  # Characters.
_MESSAGE_COST = 200  # Rendering a message takes as long as tokenizing so many characters.
_FOR_VAST_TEXTS = ThreadPoolExecutor(2, "vast-text")


async def in_thread(prompts: Iterable[Prompt], work: Callable[[], Result]) -> Result:
    executor = _FOR_VAST_TEXTS if sum(map(_size, prompts)) > VAST else None
    run = contextvars.copy_context().run
    return await asyncio.get_running_loop().run_in_executor(executor, run, work)


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Conversation):
        return sum(_MESSAGE_COST + len(message.content) for message in prompt.messages)
    return len(prompt)
