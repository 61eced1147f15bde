"""The scheduler and the slots, against a cache that checks every move as llama.cpp would."""

import math
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from worker.llamacpp.core.cost_model import CostModel
from worker.llamacpp.core.kv_cache import Slots
from worker.llamacpp.core.scheduler import SCORING_ROWS, Scheduler, Sequence
from worker.llamacpp.sampling.ngram import NgramProposer


@dataclass(eq=False)
class Cell:
    history: tuple  # Every token that went into it, its own last.


class Cache:
    def __init__(self, slots, kind):
        self.slots = [[] for _ in range(slots)]
        self.kind = kind
        self.divisible = kind != "recurrent"

    def can_rewind(self, slot, length):
        return self.divisible and (self.kind == "full" or len(self.slots[slot]) - length <= 3)

    def can_keep(self, slot, length):
        held = len(self.slots[slot])
        return length in (0, held) or (length < held and self.can_rewind(slot, length))

    def cut(self, slot, length):
        assert self.can_keep(slot, length)
        del self.slots[slot][length:]

    def share(self, source, target, length):
        assert self.divisible
        assert self.can_keep(source, length)
        assert not self.slots[target]
        self.slots[target] = self.slots[source][:length]

    def compute(self, chunk):
        cells = self.slots[chunk.slot]
        assert len(cells) == chunk.start
        for token in chunk.tokens:
            cells.append(Cell((*(cells[-1].history if cells else ()), token)))
        assert (
            list(cells[-1].history) == (chunk.sequence.tokens + chunk.sequence.draft)[: chunk.end]
        )

    def used(self):
        return len({cell for cells in self.slots for cell in cells})


class Rig:
    def __init__(
        self,
        max_sequences=4,
        spare=4,
        cells=1000,
        step_tokens=32,
        kind="full",
        drafts=False,
        deep=math.inf,
    ):
        self.max_sequences, self.cells, self.step_tokens = max_sequences, cells, step_tokens
        self.cache = Cache(max_sequences + spare, kind)
        self.slots = Slots(self.cache, max_sequences + spare, cells)
        costs = CostModel(deep=deep) if drafts and kind == "full" else None
        self.scheduler = Scheduler(self.slots, max_sequences, step_tokens, costs)
        self.left = {}  # Tokens still to generate, the oldest sequence first.
        self.scored = {}
        self.proposer = {}
        self.computed = 0

    def add(self, prompt, output=1, score=False):
        sequence = Sequence(list(prompt), len(prompt) - 1 if score else 0)
        self.left[sequence], self.scored[sequence] = output, []
        self.proposer[sequence] = NgramProposer(prompt)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.left[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        chunks = self.scheduler.schedule()
        # Nobody starves: those that advance are the oldest, and there is always one.
        assert [chunk.sequence for chunk in chunks] == list(self.left)[: max(1, len(chunks))]
        assert len({chunk.slot for chunk in chunks}) == len(chunks) <= self.max_sequences
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.step_tokens
        assert sum(chunk.rows for chunk in chunks) <= self.max_sequences + SCORING_ROWS
        for chunk in chunks:
            self.cache.compute(chunk)
            self.computed += len(chunk.tokens)
        assert self.cache.used() <= self.cells
        for chunk in chunks:
            self.sample(chunk)
        self.scheduler.record(chunks)
        for sequence in [sequence for sequence, left in self.left.items() if not left]:
            self.remove(sequence)
        return chunks

    def sample(self, chunk):
        sequence = chunk.sequence
        positions = range(chunk.end - chunk.rows, chunk.end)
        self.scored[sequence] += [each for each in positions if each < sequence.to_score]
        if chunk.end >= len(sequence.tokens):
            draft = chunk.tokens[len(sequence.tokens) - chunk.start :]
            assert chunk.rows > len(draft)
            assert self.scored[sequence] == list(range(sequence.to_score))
            for guess in (*draft, None):
                sequence.tokens.append(sum(sequence.tokens) % 3)
                self.proposer[sequence].accept(sequence.tokens[-1])
                self.left[sequence] -= 1
                if sequence.tokens[-1] != guess:
                    break
            sequence.draft = self.proposer[sequence].draft(self.left[sequence] - 1)
            sequence.matched = self.proposer[sequence].matched

    def drain(self):
        for _ in range(20_000):
            if not self.left:
                return
            self.step()
        raise AssertionError("The sequences never finished")


prompts = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(0, 80),
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
)
moves = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 35), st.booleans()),
    st.tuples(st.just("step"), st.integers(1, 10)),
    st.tuples(st.just("follow up"), st.integers(0, 50)),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
)
rigs = st.builds(
    Rig,
    max_sequences=st.integers(1, 5),
    spare=st.integers(0, 3),
    cells=st.integers(120, 200),
    step_tokens=st.integers(5, 100),
    kind=st.sampled_from(["full", "window", "recurrent"]),
    drafts=st.booleans(),
    deep=st.sampled_from([5, math.inf]),
)


@settings(max_examples=300)
@given(rigs, st.lists(moves, min_size=10, max_size=40))
def test_any_traffic_keeps_the_cache_right_and_finishes(rig, script):
    for move, *arguments in script:
        if move == "add":
            rig.add(*arguments)
        elif move == "follow up" and rig.scored:
            earlier = list(rig.scored)[arguments[0] % len(rig.scored)]
            rig.add([*earlier.tokens[:110], 2], output=9)
        elif move == "cancel" and rig.left:
            rig.remove(list(rig.left)[arguments[0] % len(rig.left)])
        elif move == "step":
            for _ in range(arguments[0]):
                if rig.left:
                    rig.step()
    rig.drain()
    assert rig.slots.room == rig.cells


def test_a_long_prompt_does_not_stall_a_stream():
    rig = Rig()
    stream = rig.add([1], output=50)
    rig.step()
    rig.add([2] * 500)
    for _ in range(10):
        assert [len(chunk.tokens) for chunk in rig.step()] == [1, 31]
    assert len(stream.tokens) == 12


def test_identical_prompts_that_arrive_together_are_computed_once():
    rig = Rig(cells=130)  # Too few for two copies.
    sequences = [rig.add(range(100), output=5) for _ in range(4)]
    rig.drain()
    assert [sequence.cached for sequence in sequences] == [0, 99, 99, 99]
    assert rig.computed == 99 + 4 * 5


def test_prompts_that_share_little_start_together():
    rig = Rig(step_tokens=100)
    for number in range(4):
        rig.add([7, 7] + [number] * 20)
    assert len(rig.step()) == 4


def test_borrowing_a_system_prompt_spares_the_conversation_it_came_from():
    rig = Rig(max_sequences=1, spare=1)
    first = rig.add([9] * 20 + [1] * 20)
    rig.drain()
    other = rig.add([9] * 20 + [2] * 20)
    rig.drain()
    again = rig.add([*first.tokens, 5])
    rig.drain()
    assert (other.cached, again.cached) == (20, 40)


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig(cells=100)
    for token in (1, 2, 1, 3):
        rig.add([token] * 40)
        rig.drain()
    kept, evicted = rig.add([1] * 40), rig.add([2] * 40)
    rig.drain()
    assert kept.cached == 39
    assert evicted.cached <= 20


def test_a_full_cache_preempts_the_youngest_which_later_finishes():
    rig = Rig(cells=60)
    old, young = rig.add([1] * 10, output=40), rig.add([2] * 10, output=40)
    while old in rig.left:
        rig.step()
    assert 10 < len(young.tokens) < 50
    rig.drain()
    assert (len(young.tokens), young.cached) == (50, 0)


def test_a_recurrent_state_is_reused_whole_or_not_at_all():
    rig = Rig(kind="recurrent")
    first = rig.add([1] * 30, output=3)
    rig.drain()
    diverging, continuing = rig.add([1] * 29 + [7, 7]), rig.add([*first.tokens, 7])
    rig.drain()
    assert (diverging.cached, continuing.cached) == (0, 32)


def test_a_draft_grows_with_its_match_and_shrinks_with_the_batch():
    def drafted(streams, matched):
        rig = Rig(max_sequences=16, step_tokens=200, drafts=True)
        sequences = [rig.add([number], output=50) for number in range(streams)]
        rig.step()
        sequences[0].draft, sequences[0].matched = [0] * 8, matched
        return len(rig.scheduler.schedule()[0].tokens) - 1

    assert 0 == drafted(16, 3) < drafted(1, 3) < drafted(1, 30) == 8
