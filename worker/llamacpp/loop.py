"""The continuous-batching loop. A step is schedule, compute, sample, deliver."""

import logging
import threading
from copy import copy

from cluster.errors import EngineError, TokenyardError, UnavailableError
from worker.llamacpp.generation import Generation
from worker.llamacpp.native import Context
from worker.llamacpp.scheduler import Scheduler, Sequence
from worker.llamacpp.stream import Outcome, Stream, deliver

logger = logging.getLogger(__name__)


class Loop:
    """`run` occupies one thread. The other public methods are for any thread, and never block."""

    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self.steps = 0
        self._context = context
        self._scheduler = scheduler
        self._live: dict[Sequence, tuple[Generation, Stream]] = {}
        self._mail = threading.Condition()  # Guards the three fields below.
        self._joining: list[tuple[Generation, Stream]] = []
        self._leaving: list[Sequence] = []
        self._end: TokenyardError | None = None

    def submit(self, generation: Generation, stream: Stream) -> None:
        with self._mail:
            self.check_open()
            self._joining.append((generation, stream))
            self._mail.notify()

    def cancel(self, generation: Generation) -> None:
        with self._mail:
            self._leaving.append(generation.sequence)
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
        except Exception as error:
            logger.exception("The llama.cpp loop failed")
            self._end_with(EngineError(f"The llama.cpp loop failed: {error}"))
        assert self._end
        readers = [*self._live.values(), *self._joining]
        deliver([(stream, copy(self._end)) for _, stream in readers])

    def _end_with(self, error: TokenyardError) -> None:
        with self._mail:
            self._end = self._end or error
            self._mail.notify()

    def _read_mail(self) -> bool:
        """Let sequences join and leave, waiting only if there is no work. False means stop."""
        with self._mail:
            self._mail.wait_for(lambda: self._live or self._joining or self._leaving or self._end)
            for generation, stream in self._joining:
                self._live[generation.sequence] = generation, stream
                self._scheduler.add(generation.sequence)
            for sequence in self._leaving:
                self._retire(sequence)
            self._joining.clear()
            self._leaving.clear()
            return self._end is None

    def _step(self) -> None:
        chunks = self._scheduler.schedule()
        logits = self._context.decode(chunks)
        self._scheduler.record(chunks)
        self.steps += 1
        outcomes: list[tuple[Stream, Outcome]] = []
        ended = []
        row = 0
        for chunk in chunks:
            generation, stream = self._live[chunk.sequence]
            try:
                if batch := generation.advance(chunk, logits[row : row + chunk.rows]):
                    outcomes.append((stream, batch))
                if generation.finish:
                    ended.append(chunk.sequence)
            except EngineError as error:
                # Its traceback would keep alive a view of logits that the next step overwrites.
                outcomes.append((stream, error.with_traceback(None)))
                ended.append(chunk.sequence)
            row += chunk.rows
        deliver(outcomes)
        # Only after delivery, so that a failure in between leaves no reader waiting.
        for sequence in ended:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if self._live.pop(sequence, None):
            self._scheduler.remove(sequence)
