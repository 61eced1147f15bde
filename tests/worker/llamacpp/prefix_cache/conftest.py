from functools import partial

import pytest

from cluster.protocol.engine import Sampling
from tests.worker.llamacpp.answers import answer, chosen, request
from tests.worker.llamacpp.tiny import CONTEXT


@pytest.fixture
def start(start):
    return partial(start, context_length=CONTEXT, kv_tokens=CONTEXT)


@pytest.fixture
def checked(start):
    """Answers a prompt, with the logprobs that a fresh computation gives."""
    fresh = {}

    async def check(engine, prompt, architecture="llama", max_tokens=8, **fields):
        asked = request(prompt, max_tokens, sampling=Sampling(seed=1), logprobs=0, **fields)
        reply = await answer(engine, asked)
        if architecture not in fresh:
            fresh[architecture] = start(architecture, max_sequences=1, memory_tier=0)
        # Scoring a prompt takes nothing from the cache.
        whole = (*prompt, *asked.generated, *reply.ids)
        scored = await answer(fresh[architecture], request(whole, 1, prompt_logprobs=0))
        expected = chosen(scored.prompt_logprobs)[-len(reply.ids) :]
        assert chosen(reply.logprobs) == pytest.approx(expected, abs=0.02)
        return reply

    return check
