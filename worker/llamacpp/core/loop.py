"""The continuous-batching loop. A step is schedule, compute, sample, deliver."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from copy import copy
from functools import partial
from itertools import groupby

from cluster.errors import EngineError, TokenyardError, UnavailableError
from cluster.protocol.engine import TokenBatch
from worker.llamacpp.core.batching import divide
from worker.llamacpp.core.request_state import Generation
from worker.llamacpp.core.scheduler import Chunk, Scheduler, Sequence
from worker.llamacpp.native.context import Context
from worker.stream import Outcome, Stream, deliver

logger = logging.getLogger(__name__)

# Work outside the batch that needs the loop's threads. It does a small piece at each `next`.
Errand = Generator[TokenBatch | None, None, None]


class Loop:
    """`run` occupies one thread. The other public methods but `pause` are for any thread.

    They never block.
    """

    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self.steps = 0
        self._context = context
        self.scheduler = scheduler
        self._live: dict[Sequence, Generation] = {}
        self._errands: list[Errand] = []  # The next to have a turn first.
        self._turn: Errand | None = None  # The one that is running.
        self._resumed = 0.0  # When it last got the thread.
        self._ahead = 0.0  # By how many seconds the last pause overran.
        self._mail = threading.Condition()  # Guards the three fields below.
        self._streams: dict[Generation | Errand, Stream] = {}
        self._letters: list[Callable[[], object]] = []
        self._end: TokenyardError | None = None

    @property
    def idle(self) -> bool:
        return not (self._live or self._errands)

    def submit(self, work: Generation | Errand, stream: Stream) -> None:
        with self._mail:
            self.check_open()
            self._streams[work] = stream
            self.post(partial(self._join, work))

    def cancel(self, work: Generation | Errand) -> None:
        self.post(partial(self._leave, work))

    def post(self, letter: Callable[[], object]) -> None:
        """Have it called between two steps, after all that was posted before."""
        with self._mail:
            self._letters.append(letter)
            self._mail.notify()

    def stop(self) -> None:
        self._end_with(UnavailableError("The replica is shutting down: send the request again."))

    def check_open(self) -> None:
        """Raise the error that ended the loop, if one has."""
        if self._end:
            raise copy(self._end)

    def run(self) -> None:
        try:
            while self._read_mail():
                if self._live:
                    self._step()
                if self._errands:
                    self._run_errand()
        except Exception as error:
            self._fail(error)
        assert self._end
        deliver([(stream, copy(self._end)) for stream in self._streams.values()])
        for errand in self._errands:
            errand.close()

    def pause(self) -> None:
        """For an errand that cannot yield, being inside a long call to llama.cpp.

        The batch gets as much time as the errand has had. This raises if the errand is to end.
        """
        now = time.monotonic()
        due = now + (now - self._resumed) - self._ahead
        try:
            while self._read_mail() and self._turn in self._streams and self._live:
                if time.monotonic() >= due:
                    break
                self._step()
        except Exception as error:
            self._fail(error)
        self.steps += 1
        self._resumed = time.monotonic()
        self._ahead = max(0, self._resumed - due)
        self.check_open()
        if self._turn not in self._streams:
            raise EngineError("The request was cancelled.")

    def _fail(self, error: Exception) -> None:
        logger.exception("The llama.cpp loop failed")
        self._end_with(EngineError(f"The llama.cpp loop failed: {error}"))

    def _end_with(self, error: TokenyardError) -> None:
        with self._mail:
            self._end = self._end or error
            self._mail.notify()

    def _read_mail(self) -> bool:
        """Let work join and leave, waiting only if there is none. False means stop."""
        with self._mail:
            self._mail.wait_for(lambda: not self.idle or self._letters or self._end)
            letters, self._letters = self._letters, []
        for letter in letters:
            letter()
        return self._end is None

    def _join(self, work: Generation | Errand) -> None:
        if isinstance(work, Generation):
            self._live[work.sequence] = work
            self.scheduler.add(work.sequence)
        else:
            self._errands.append(work)

    def _leave(self, work: Generation | Errand) -> None:
        with self._mail:
            if self._streams.pop(work, None) is None:
                return
        if isinstance(work, Generation):
            del self._live[work.sequence]
            self.scheduler.remove(work.sequence)
        else:
            self._errands.remove(work)
            if work is not self._turn:
                work.close()

    def _step(self) -> None:
        """llama.cpp applies an adapter to a whole batch, so each has a batch of its own."""
        current = self._context.adapter  # First, which saves a change.
        chunks = sorted(
            self.scheduler.schedule(),
            key=lambda chunk: (chunk.sequence.adapter != current, chunk.sequence.adapter),
        )
        for adapter, group in groupby(chunks, lambda chunk: chunk.sequence.adapter):
            self._context.use(adapter)
            for batch in divide(list(group), self.scheduler.deep, self.scheduler.distinct):
                self._compute(batch.chunks, batch.filler)

    def _compute(self, chunks: list[Chunk], filler: int) -> None:
        logits = self._context.decode(chunks, filler)
        self.steps += 1
        outcomes: list[tuple[Stream, Outcome]] = []
        ended = []
        row = 0
        for chunk in chunks:
            generation = self._live[chunk.sequence]
            stream = self._streams[generation]
            try:
                if batch := generation.advance(chunk, logits[row : row + chunk.rows]):
                    outcomes.append((stream, batch))
                if generation.finish:
                    ended.append(generation)
            except EngineError as error:
                # Its traceback would keep alive a view of logits that the next step overwrites.
                outcomes.append((stream, error.with_traceback(None)))
                ended.append(generation)
            row += chunk.rows
        self.scheduler.record(chunks)
        deliver(outcomes)
        # Only after delivery, so that a failure in between leaves no reader waiting.
        for generation in ended:
            self._leave(generation)

    def _run_errand(self) -> None:
        self._errands.append(errand := self._errands.pop(0))
        self._turn, self._resumed = errand, time.monotonic()
        outcome: Outcome | None
        try:
            outcome = next(errand)
        except TokenyardError as error:
            outcome = error.with_traceback(None)
        except Exception as error:  # An errand has contexts of its own, so the batch is unharmed.
            logger.exception("An inspection or the encoding of media failed")
            outcome = EngineError(f"The request failed in llama.cpp: {error!r}")
        self._turn = None
        self.steps += 1
        if errand not in self._streams:  # It was cancelled in a pause, which ended it.
            return
        if outcome:
            deliver([(self._streams[errand], outcome)])
        if isinstance(outcome, TokenyardError) or (outcome and outcome.finish):
            self._leave(errand)
