"""One request's output so far: what may follow it, and whether it has ended."""

from collections.abc import Iterator

from cluster.protocol.engine import Finish, GenerateRequest
from worker.llamacpp.sampling.grammar import GrammarMask
from worker.llamacpp.sampling.sampler import Floats, Sampler


class Output:
    def __init__(self, request: GenerateRequest, grammar: GrammarMask | None) -> None:
        self.sampler = Sampler(request.sampling, request.prompt)
        self.finish: Finish | None = None
        self.room = request.max_tokens  # How many more tokens it may take.
        self._stop_ids = request.stop_ids
        self._grammar = grammar
        self._may_skip = not request.sampling.mirostat  # Which learns from every sample.
        # An earlier attempt may have died between its last token and its finish reason.
        for token in request.generated:
            self.accept(token)

    def sample(self, logits: Floats) -> int | None:
        """Choose a token without accepting it. None, and the output has ended, if none fits."""
        allowed = None
        if self._grammar and (allowed := self._grammar.allowed()) is None:
            self.finish = Finish.STOP
            return None
        return self.sampler.sample(logits, allowed)

    def forced(self) -> Iterator[int]:
        """The next tokens for which the grammar leaves no choice. Accept each as it comes."""
        if self._grammar and self._may_skip and not self.finish:
            for token in self._grammar.forced():
                if self.finish or token in self._stop_ids:
                    return
                yield token

    def accept(self, token: int) -> None:
        self.room -= 1
        self.sampler.accept(token)
        stopped = token in self._stop_ids
        if self._grammar and not stopped:
            self._grammar.accept(token)
            stopped = self._grammar.ended
        if stopped:
            self.finish = Finish.STOP
        elif self.room <= 0:
            self.finish = Finish.LENGTH
