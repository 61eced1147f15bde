"""What a request takes from stored responses: the turns before it, and the items it refers to."""

from collections.abc import Awaitable, Callable

from cluster.errors import RequestError
from router.api.responses.errors import BrokenChainError
from router.api.responses.output import ENDED, response_of_item
from router.context.memory import TEXT_FACTOR, MemoryLease
from router.store.tenant_responses import Json, TenantResponses, Turn

MAX_CHAIN = 10_000
MAX_HISTORY_BYTES = 64 * 1024 * 1024

_PREVIOUS = "previous_response_id"


class History:
    """It opens the store only if the request needs something from it."""

    def __init__(
        self,
        open_responses: Callable[[], Awaitable[TenantResponses]],
        why_missing: str,
        memory: MemoryLease,
    ) -> None:
        self._memory = memory
        self._open_responses = open_responses
        self._opened: TenantResponses | None = None
        self._why_missing = why_missing
        self._turns: dict[str, Turn] = {}
        self._size = 0

    async def through(self, last: str) -> list[Json]:
        """Every item of a chain of responses, which are all kept afresh from now."""
        responses = await self._responses()
        response = await responses.get(last)
        if response and response["status"] not in ENDED:
            raise RequestError(f"{last} has not ended yet. Wait for it, or cancel it.", _PREVIOUS)
        chain: dict[str, Turn] = {}
        id: str | None = last
        while id is not None:
            turn = await self._turn(id, _PREVIOUS)
            if turn is None:
                which = f"{id}, an earlier turn of {last}," if chain else repr(id[:200])
                raise BrokenChainError(
                    f"The response {which} is not stored. {self._why_missing} "
                    "Send the conversation as input instead.",
                    _PREVIOUS,
                )
            chain[id], id = turn, turn.previous
        await responses.renew(list(chain))
        return [item for turn in reversed(chain.values()) for item in turn.input + turn.output]

    async def item(self, id: str) -> Json:
        turn = await self._turn(response_of_item(id), "input")
        for item in turn.output if turn else ():
            if item["id"] == id:
                return item
        message = f"The item {id[:200]!r} is not in a stored response's output. {self._why_missing}"
        raise RequestError(message, "input")

    async def _responses(self) -> TenantResponses:
        self._opened = self._opened or await self._open_responses()
        return self._opened

    async def _turn(self, id: str, param: str) -> Turn | None:
        turn = self._turns.get(id) or await (await self._responses()).turn(id)
        if turn is None:
            return None
        # Counted at each use: many short references to one long item make a long prompt.
        self._turns[id], self._size = turn, self._size + turn.size
        if len(self._turns) > MAX_CHAIN or self._size > MAX_HISTORY_BYTES:
            raise RequestError(
                f"The stored history is past the limit of {MAX_CHAIN} responses or "
                f"{MAX_HISTORY_BYTES} bytes. Start again, with the latest turns as input.",
                param,
            )
        self._memory.add(turn.size * TEXT_FACTOR)
        return turn
