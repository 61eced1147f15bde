import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.worker.llamacpp.test_scheduler import Rig
from worker.llamacpp.core.positions import Span, Spans


def span(start, times, following, causal=True):
    return Span(start, np.array(times, np.int32)[:, None].repeat(4, 1), following, causal)


def test_tokens_after_an_image_with_mrope_have_lower_positions():
    spans = Spans((span(2, [2] * 6, 5), span(9, [6] * 4, 8)))
    assert [spans.position(index) for index in range(14)] == [0, 1, *[2] * 6, 5, *[6] * 4, 8]
    cuts = {length: spans.boundary(length) for length in range(15) if spans.can_cut(length)}
    assert cuts == {0: 0, 1: 1, 2: 2, 8: 3, 9: 6, 13: 7, 14: 9}


def test_only_a_causal_span_can_be_cut():
    assert Spans((span(1, [1, 2, 3], 4),)).can_cut(2)
    assert not Spans((span(1, [1, 2, 3], 4, causal=False),)).can_cut(2)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 30)), min_size=1, max_size=4),
    st.booleans(),
    st.integers(2, 40),
)
def test_a_chunk_is_text_or_one_span_and_a_stream_keeps_going(parts, causal, step_tokens):
    rig = Rig(step_tokens=step_tokens)
    stream = rig.add([1], output=1000)
    tokens, spans = [], []
    for number, (words, length) in enumerate(parts):
        start = len(tokens) + words
        tokens += [2] * words + [-1 - number] * length
        spans.append(span(start, range(start, start + length), start + length, causal))
    seeing = rig.add([*tokens, 2])
    seeing.spans = Spans(tuple(spans))
    seeing.embeddings = {token: np.empty(0) for token in tokens if token < 0}
    if not causal:
        rig.step_tokens += 30  # The rig's own check of the budget.
    while seeing in rig.left:
        first, chunk = rig.step()
        assert first.sequence is stream
        assert len(set(chunk.tokens)) == 1
        if not causal and chunk.tokens[0] < 0:
            assert len(chunk.tokens) == tokens.count(chunk.tokens[0])
