"""The contract's `PrefixCache`, on vLLM."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.protocol.engine import GenerateRequest
from cluster.protocol.kv_cache import AskPeer, CacheStats, Tier
from cluster.protocol.prefix import BLOCK_TOKENS
from worker.vllm.cache.identity import digest
from worker.vllm.cache.plan import CachePlan
from worker.vllm.cache.tracker import Tracker
from worker.vllm.cache.transfer import PrefixQuestion, Submit, Transfer
from worker.vllm.submission import Submission

_WARM_SHARE = 0.25  # Of the KV cache, whose own prefixes are pushed out for what is copied.


@dataclass(frozen=True, slots=True)
class HotQuestion:
    kv_format: str
    tokens: int


class VllmCache:
    def __init__(self, llm: Any, plan: CachePlan, submit: Submit) -> None:
        config = llm.vllm_config.cache_config
        self._plan = plan
        self._submit = submit
        self._context_length: int = llm.model_config.max_model_len
        self._kv_tokens: int = config.kv_cache_size_tokens or 0
        self._tracker = Tracker(llm, plan)
        self._kv_format = f"vllm-{digest(plan.kv_format, plan.reach, config.block_size)}"
        self._transfer = Transfer(self._tracker, plan, self._kv_format, submit)

    @property
    def kv_format(self) -> str:
        return self._kv_format if self._plan.transfers and self._tracker.works else ""

    @property
    def waiting(self) -> int:
        return self._transfer.waiting

    async def run_trial(self) -> None:
        """Fill a block, so that a connector that cannot store one fails now and not on a client."""
        tracker = self._tracker
        await tracker.refresh()
        length = max(tracker.block_tokens, BLOCK_TOKENS) * 2 + 1
        if not tracker.works or length >= self._context_length:
            return
        request = GenerateRequest("trial", (10,) * length, 2, cache_salt="trial")
        async with self._submit(request) as submission:
            async for _ in tracker.outputs(submission):
                pass
        if not await self.blocks():
            tracker.give_up("vLLM did not report the blocks of a trial request.")
        tracker.index.unlink_all()
        tracker.loaded_tokens.clear()

    def outputs(
        self, submission: Submission, request: GenerateRequest
    ) -> AsyncGenerator[Any, None]:
        if not self.kv_format:
            return self._tracker.outputs(submission)
        # vLLM computes the whole of a prompt whose logprobs it gives.
        pulls = request.keep_prefix and request.prompt_logprobs is None
        return self._transfer.outputs(submission, request.kv_source if pulls else None)

    async def blocks(self) -> Mapping[int, Tier] | None:
        await self._tracker.refresh()
        return self._tracker.index.blocks() if self._tracker.works else None

    def connect(self, ask: AskPeer) -> None:
        self._transfer.ask = ask

    async def answer(self, question: Any) -> Any:
        if not self.kv_format:
            return None
        if isinstance(question, PrefixQuestion):
            return await self._transfer.offer(question)
        if isinstance(question, HotQuestion) and question.kv_format == self.kv_format:
            await self._tracker.refresh()
            return list(self._tracker.hot_prefixes.hottest(question.tokens))
        return None

    async def warm(self, peers: Sequence[str]) -> None:
        transfer = self._transfer
        if not self.kv_format or transfer.ask is None or self._plan.recurrent:
            return
        for peer in peers:
            question = HotQuestion(self.kv_format, int(self._kv_tokens * _WARM_SHARE) // len(peers))
            hottest = await transfer.while_alive(peer, transfer.ask(peer, question), of_peer=True)
            faults = self._tracker.faults.total()
            for request in hottest or ():
                await self._tracker.refresh()  # So that a shared beginning is pulled once.
                if self._tracker.faults.total() > faults:
                    break
                await transfer.copy(request, peer)

    def stats(self) -> CacheStats:
        return self._tracker.stats()

    def close(self) -> None:
        self._tracker.close()
