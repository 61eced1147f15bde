"""How a step is divided into calls, and that the division changes no answer."""

import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.protocol.engine import Sampling
from tests.worker.llamacpp.answers import answer, request
from worker.llamacpp.core import loop
from worker.llamacpp.core.batching import divide
from worker.llamacpp.core.scheduler import TILE, Chunk, Sequence


def chunks_of(*shapes):
    return [
        Chunk(Sequence([]), slot, depth, [1] * size, 1) for slot, (size, depth) in enumerate(shapes)
    ]


def calls(*shapes, deep=400, distinct=1):
    batches = divide(chunks_of(*shapes), deep, distinct)
    return [([len(chunk.tokens) for chunk in batch.chunks], batch.filler) for batch in batches]


@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(0, 5000)), min_size=1, max_size=12),
    st.sampled_from([10, 400, math.inf]),
    st.floats(0.1, 1),
)
def test_each_chunk_is_computed_once_and_filler_fits_its_cells(shapes, deep, distinct):
    batches = divide(chunks_of(*shapes), deep, distinct)
    assert sorted(c.slot for batch in batches for c in batch.chunks) == list(range(len(shapes)))
    assert all(0 <= batch.filler < TILE for batch in batches)
    if deep == math.inf:  # As for a model that cannot take filler back.
        assert [batch.filler for batch in batches] == [0]


def test_a_prompt_shares_a_call_with_short_streams_and_not_with_long_ones():
    assert calls(*[(1, 5)] * 4, (64, 0)) == [([1, 1, 1, 1, 64], 0)]
    assert calls(*[(1, 2000)] * 4, (64, 0)) == [([1, 1, 1, 1], 0), ([64], 0)]


def test_filler_completes_a_tile_only_where_attention_is_the_cost():
    assert calls((48, 2000)) == [([48], 16)]
    assert calls((48, 0)) == [([48], 0)]
    assert calls((8, 2000)) == [([8], 0)]


async def test_divided_and_filled_steps_give_the_same_answers(start, monkeypatch):
    greedy = {"sampling": Sampling(temperature=0), "logprobs": 0}
    asked = [request(range(n, n + 50 + 20 * n), 12, **greedy) for n in range(4)]
    seen = []

    async def answers(deep):
        def divided(chunks, _, distinct):
            seen.append(divide(chunks, deep, distinct))
            return seen[-1]

        monkeypatch.setattr(loop, "divide", divided)
        engine = start(kv_tokens=256)
        return await asyncio.gather(*(answer(engine, each) for each in asked))

    for plain, divided in zip(await answers(math.inf), await answers(1), strict=True):
        assert plain.ids == divided.ids
        assert plain.logprobs[-1].chosen == pytest.approx(divided.logprobs[-1].chosen, abs=0.01)
    assert any(len(batches) > 1 for batches in seen)
    assert any(batch.filler for batches in seen for batch in batches)
