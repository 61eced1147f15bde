"""Which tokens the next step computes.

There are no phases. A sequence has tokens known and tokens computed, and a step spends one budget
on closing the gap. A new prompt, a stream's next token and a preempted sequence differ only in
how wide their gap is.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from worker.llamacpp.core.cost_model import CostModel
from worker.llamacpp.core.kv_cache import Prefix, Slot, Slots, common_length
from worker.llamacpp.core.positions import Spans
from worker.llamacpp.sampling.sampler import Floats

# Prompt logprobs take a row of logits for every token. This many more a step bounds their memory.
SCORING_ROWS = 64
# A shared prefix this long takes more time to compute again than to wait a step for.
_WORTH_WAITING = 16
# Drafts change the shape of a batch, so llama.cpp builds its graph again. They must save more.
_LEAST_GAIN = 1


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    # The logits of this many leading positions are wanted too, and `scored` of them are out.
    to_score: int = 0
    scored: int = 0
    cached: int | None = None  # The tokens that it found in the cache when it first ran.
    salt: str = ""
    adapter: int = 0  # Its handle. Sequences with different adapters must have different salts.
    # A guess at what follows `tokens`, from a passage of which `matched` tokens came true.
    draft: list[int] = field(default_factory=list)
    matched: int = 0
    # Its media, whose tokens have negative ids, and the rows that each such id stands for.
    spans: Spans = field(default_factory=Spans)
    embeddings: Mapping[int, Floats] = field(default_factory=dict)

    @property
    def scoring(self) -> bool:
        return self.scored < self.to_score

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from the cache, which keeps no logits."""
        return self.tokens[: self.scored if self.scoring else -1]


@dataclass(frozen=True, slots=True)
class Chunk:
    """A run of one sequence's tokens and draft, of which the last `rows` yield logits.

    It is all text, or all within one span of media, which yields none.
    """

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]
    rows: int
    drafted: int = 0  # How many of its last tokens are the draft.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class _Budget:
    """What is left of a step, once each running sequence has had one token and one row."""

    tokens: int
    rows: int = SCORING_ROWS

    def spend(self, sequence: Sequence, slot: Slot) -> Chunk:
        start = len(slot.tokens)
        extra = min(len(sequence.tokens) - start - 1, self.tokens)
        if sequence.scoring:
            extra = min(extra, self.rows)
            self.rows -= extra
        end = start + 1 + extra
        if sequence.embeddings:
            end = sequence.spans.fit(start, end)
        # A span that cannot be divided overdraws the step.
        self.tokens = max(0, self.tokens - (end - start - 1))
        rows = end - start if sequence.scoring else int(end == len(sequence.tokens))
        return Chunk(sequence, slot.id, start, sequence.tokens[start:end], rows)

    def add_drafts(self, chunks: list[Chunk], costs: CostModel) -> list[Chunk]:
        """A guess pays if it is likelier than its cost's share of what a sure token costs."""
        overhead = costs.step / sum(len(chunk.tokens) for chunk in chunks)
        gain, drafted = 0.0, []
        for chunk in chunks:
            cost = costs.token(chunk.end)
            sequence, chance, length = chunk.sequence, 1.0, 0
            most = min(len(sequence.draft), self.tokens, self.rows)
            while chunk.end == len(sequence.tokens) and length < most:
                # The longer a passage has been repeated, the likelier it is to go on.
                chance *= 1 - 1 / (sequence.matched + length - 1)
                if (profit := chance * (cost + overhead) - cost) <= 0:
                    break
                gain, length = gain + profit, length + 1
            self.tokens -= length
            self.rows -= length
            tokens = chunk.tokens + sequence.draft[:length]
            drafted.append(replace(chunk, tokens=tokens, rows=chunk.rows + length, drafted=length))
        return drafted if gain > _LEAST_GAIN else chunks


class Scheduler:
    """First come, first served. Any one sequence must fit the cache by itself."""

    def __init__(
        self,
        slots: Slots,
        max_sequences: int,
        step_tokens: int,
        drafts: CostModel | None = None,
    ) -> None:
        """With `drafts`, the cache must be able to take back any slot's last tokens."""
        self.preemptions = self.draft_tokens = self.accepted_draft_tokens = 0
        self._slots = slots
        self._drafts = drafts
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}  # Oldest first.

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._slots.release(self._running.pop(sequence))
        else:
            self._waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Plan a step, and clear the cells for it. Every running sequence advances."""
        while self._owed() > self._slots.room:
            self._preempt()
        budget = _Budget(self._step_tokens - len(self._running))
        chunks = [budget.spend(sequence, slot) for sequence, slot in self._running.items()]
        while self._waiting and budget.tokens and len(self._running) < self._max_sequences:
            slot = self._admit(self._waiting[0])
            if slot is None:
                break
            budget.tokens -= 1
            chunks.append(budget.spend(self._waiting.popleft(), slot))
        if self._drafts and any(chunk.sequence.draft for chunk in chunks):
            budget.tokens = min(budget.tokens, self._slots.room - self._owed())
            chunks = budget.add_drafts(chunks, self._drafts)
        self._slots.evict(sum(len(chunk.tokens) for chunk in chunks))
        return chunks

    def record(self, chunks: list[Chunk]) -> None:
        """Note that chunks were computed and sampled. Only now may others share their cells."""
        for chunk in chunks:
            sequence = chunk.sequence
            right = len(chunk.tokens)
            if self._drafts:
                # A sequence's last token is yet to be computed, even if the draft had it.
                end = min(chunk.end, len(sequence.tokens) - 1)
                right = common_length(chunk.tokens, sequence.tokens[chunk.start : end])
            if chunk.drafted:
                guessed = sequence.tokens[chunk.end - chunk.drafted : chunk.end]
                self.draft_tokens += chunk.drafted
                self.accepted_draft_tokens += common_length(chunk.tokens[-chunk.drafted :], guessed)
            self._slots.extend(self._running[sequence], chunk.tokens, right)
            if sequence.scoring:
                sequence.scored = min(chunk.end, sequence.to_score)

    def _owed(self) -> int:
        """The cells that running sequences need for the tokens they already know."""
        return sum(len(each.tokens) - len(slot.tokens) for each, slot in self._running.items())

    def _preempt(self) -> None:
        # Its slot turns idle, so it computes again only what eviction takes meanwhile.
        youngest, slot = self._running.popitem()
        self.preemptions += 1
        self._slots.release(slot)
        self._waiting.appendleft(youngest)

    def _admit(self, sequence: Sequence) -> Slot | None:
        reusable = sequence.reusable
        prefix = self._slots.longest_prefix(reusable, sequence.salt)
        needed = self._slots.cost(prefix) + len(sequence.tokens) - prefix.length
        # Leave a cell for each stream's next token, or the next step would undo this admission.
        if needed + self._owed() + len(self._running) > self._slots.room:
            return None
        if self._better_prefix_is_coming(reusable, prefix):
            return None
        if sequence.cached is None:
            sequence.cached = prefix.length
        slot = self._running[sequence] = self._slots.claim(prefix)
        return slot

    def _better_prefix_is_coming(self, tokens: list[int], prefix: Prefix) -> bool:
        """Whether a running sequence is about to compute much of what this one lacks."""
        if not self._slots.can_share or prefix.length == len(tokens):
            return False
        enough = min(prefix.length + _WORTH_WAITING, len(tokens))
        return any(
            len(slot.tokens) < enough <= common_length(other.tokens, tokens)
            for other, slot in self._running.items()
            if other.salt == prefix.salt
        )
