"""The replica's end of the core's reports: it follows sequences, and keeps the index current."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from cluster.protocol.kv_cache import CacheStats, Fault, Source, Store, Tier
from worker.vllm.borrowed import Hook
from worker.vllm.cache.hot_prefixes import HotPrefixes
from worker.vllm.cache.index import BlockIndex, TrackedSequence
from worker.vllm.cache.plan import CachePlan
from worker.vllm.cache.reporter import SERIAL, TAKE_REPORT, Report
from worker.vllm.submission import Submission

logger = logging.getLogger(__name__)

_REFRESH_S = 0.5


class Tracker:
    def __init__(self, llm: Any, plan: CachePlan) -> None:
        self._llm = llm
        self._plan = plan
        self._has_connector = llm.vllm_config.kv_transfer_config is not None
        self._serials = itertools.count()
        self._sequences: dict[int, TrackedSequence] = {}
        self._of_clients: set[TrackedSequence] = set()
        self._refreshing = asyncio.Lock()
        self._stored_bytes: dict[Store, int] = {}
        self.loaded_tokens: Counter[Source] = Counter()
        self.faults: Counter[Fault] = Counter()
        self.index = BlockIndex()
        self.hot_prefixes = HotPrefixes()
        self.block_tokens = 0
        self.works = plan.reports
        self._task = asyncio.create_task(self._keep_fresh())

    async def outputs(
        self, submission: Submission, transfer: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Any, None]:
        """Run it, with these `kv_transfer_params`."""
        serial, transfer = next(self._serials), dict(transfer or {})
        if self._has_connector and not submission.prefix.keep_prefix:
            transfer["max_offload_tokens"] = 0
        extra: dict[str, Any] = {"kv_transfer_params": transfer} if transfer else {}
        sequence = TrackedSequence(submission.prefix, submission.media_tokens)
        if self.works:
            extra[SERIAL] = serial
            self._sequences[serial] = sequence
            if not submission.for_peer:
                self._of_clients.add(sequence)
        try:
            async with aclosing(submission.outputs(extra)) as outputs:
                async for output in outputs:
                    sequence.ids += output.outputs[0].token_ids
                    yield output
        finally:
            sequence.ended = True

    async def refresh(self) -> None:
        """Afterwards the index has all that vLLM did before the call."""
        # A report that is taken and not applied would be lost.
        await asyncio.shield(self._refresh())

    async def _refresh(self) -> None:
        async with self._refreshing:
            if not self.works:
                return
            ended = [serial for serial, sequence in self._sequences.items() if sequence.ended]
            try:
                (fields,) = await self._llm.collective_rpc(TAKE_REPORT)
                self._apply(Report(**fields), ended)
            except Exception as error:
                self.give_up(str(error))

    def _apply(self, report: Report, ended: list[int]) -> None:
        self.block_tokens = report.block_tokens
        self.index.apply(report.events)
        for serial, hashes in report.hashes:
            if sequence := self._sequences.get(serial):
                sequence.hashes += hashes
        for sequence in self._sequences.values():
            self.index.link(sequence, report.block_tokens)
            if sequence.keys and sequence in self._of_clients:
                self._of_clients.remove(sequence)
                self.hot_prefixes.record(sequence.request, sequence.keys)
        for serial in ended:
            self._of_clients.discard(self._sequences.pop(serial))
        self.index.prune(self._sequences.values())
        self.loaded_tokens.update(report.loaded_tokens)
        self.faults.update(report.faults)
        if limit := self._plan.memory_bytes:
            in_memory = self.index.count(Tier.MEMORY) * report.block_bytes
            self._stored_bytes["memory"] = min(in_memory, limit)
        if self._plan.disk_bytes:
            self._stored_bytes["disk"] = report.disk_bytes

    async def _keep_fresh(self) -> None:
        while self.works:
            await asyncio.sleep(_REFRESH_S)
            await self.refresh()

    def stats(self) -> CacheStats:
        return CacheStats(dict(self._stored_bytes), dict(self.loaded_tokens), dict(self.faults))

    def give_up(self, reason: str) -> None:
        if self.works and not self._llm.errored:
            logger.warning("From now on %s: %s", Hook.CACHE.value, reason)
        self.close()

    def close(self) -> None:
        self.works = False
        self._task.cancel()
        self._sequences.clear()
        self._of_clients.clear()
