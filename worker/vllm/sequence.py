"""One request in vLLM's terms, and vLLM's output in the contract's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cluster.errors import ContextLengthError, EngineError, RequestError
from cluster.protocol.engine import Finish, GenerateRequest, Logprobs, TokenBatch
from worker.vllm.masks import Rules

# vLLM's GPU sampler has room for this many, and finds out in a place where it is fatal.
MAX_LOGIT_BIAS = 1024

_FINISHES = {None: None, "abort": None, "stop": Finish.STOP, "length": Finish.LENGTH}


@dataclass(frozen=True, slots=True)
class ModelLimits:
    context_length: int
    vocabulary_size: int
    eos: int


class VllmSequence:
    """For a request as `fitted` returns it. If `captured`, its logprobs come from its logits."""

    def __init__(
        self,
        request: GenerateRequest,
        model: ModelLimits,
        media_tokens: int = 0,
        captured: bool = False,
    ) -> None:
        self._request = request
        self._model = model
        self._captured = captured
        self._alternatives = None if captured else request.logprobs
        sampling = request.sampling
        self._targets = request.inspection.targets if request.inspection else ()
        # Earlier output is cheapest as prompt, but there these two penalties do not see it. With a
        # grammar alone it can be prompt too, as the matcher skips over it by itself.
        counted = bool(sampling.presence_penalty or sampling.frequency_penalty)
        counted &= not self._targets
        self.skipped = () if counted else request.generated
        self._replay = request.generated if counted else ()
        # Only a token can stop vLLM. Without stop ids a complete grammar borrows the EOS for that.
        self._borrows_eos = request.grammar is not None and not request.stop_ids
        self._received = 0
        self._media_tokens = media_tokens
        self._first: TokenBatch | None = None  # What the first batch alone has, until it is sent.
        self.aborted = False  # Its last delta may still have tokens for the reader.
        self.prompt = [*request.prompt, *self.skipped]
        self.end_ids = [model.eos] if self._borrows_eos else sorted(request.stop_ids)

    def rules(self) -> Rules | None:
        if self._targets:
            forced = list(self._targets[len(self.skipped) :])
            return Rules(None, forced, replay=True, end_ids=self.end_ids, may_stop_early=True)
        if self._request.grammar is None and not self._replay and not self._captured:
            return None
        return Rules(
            grammar=self._request.grammar,
            generated=list(self._request.generated),
            replay=bool(self._replay),
            end_ids=self.end_ids,
            may_stop_early=not self._borrows_eos,
        )

    def sampling(self) -> dict[str, Any]:
        """Keywords for `SamplingParams`."""
        request, sampling = self._request, self._request.sampling
        return {
            "max_tokens": request.max_tokens - len(self.skipped),
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "top_k": min(sampling.top_k, self._model.vocabulary_size),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": dict(sampling.logit_bias) or None,
            "stop_token_ids": self.end_ids,
            "ignore_eos": True,  # Or vLLM adds the tokenizer's and the generation config's.
            "logprobs": self._alternatives,
            "prompt_logprobs": request.prompt_logprobs,
            "detokenize": False,
        }

    def read(self, output: Any) -> TokenBatch | None:
        """Translate a `RequestOutput` delta. None if it holds nothing new for the reader."""
        delta = output.outputs[0]
        finish = _finish(delta.finish_reason)
        self.aborted = finish is None and (self.aborted or delta.finish_reason == "abort")
        if self._received == 0 and delta.token_ids:
            self._first = self._read_prompt(output)
        replayed = self._replay[self._received : self._received + len(delta.token_ids)]
        if tuple(delta.token_ids[: len(replayed)]) != replayed:
            raise EngineError("vLLM did not replay the earlier output, so it cannot be resumed.")
        self._received += len(delta.token_ids)

        new = slice(len(replayed), -1 if finish is Finish.STOP and self._borrows_eos else None)
        ids = tuple(delta.token_ids[new])
        if not ids and finish is None:
            return None
        count = self._alternatives
        logprobs = () if count is None else _logprobs(ids, delta.logprobs[new], count)
        if first := self._first:
            self._first = None
            return replace(first, ids=ids, logprobs=logprobs, finish=finish)
        return TokenBatch(ids, logprobs, finish)

    def _read_prompt(self, output: Any) -> TokenBatch:
        prompt, count = self._request.prompt, self._request.prompt_logprobs
        scored: tuple[Logprobs, ...] = ()
        if count is not None and output.prompt_logprobs:
            scored = _logprobs(prompt[1:], output.prompt_logprobs[1 : len(prompt)], count)
        return TokenBatch(
            (),
            cached_tokens=min(output.num_cached_tokens or 0, len(prompt)),
            prompt_logprobs=scored,
            media_tokens=self._media_tokens,
        )


def _finish(reason: str | None) -> Finish | None:
    if reason not in _FINISHES:
        raise EngineError(f"vLLM ended the sequence with {reason!r}. See the replica's log.")
    return _FINISHES[reason]


def _logprobs(
    ids: tuple[int, ...], positions: list[Mapping[int, Any]], count: int
) -> tuple[Logprobs, ...]:
    result = []
    for chosen, position in zip(ids, positions, strict=True):
        # A position holds the best `count` and the chosen token. Masked tokens fill spare places.
        pairs = [(token, it.logprob) for token, it in position.items() if it.logprob > -math.inf]
        pairs.sort(key=lambda pair: -pair[1])
        result.append(Logprobs(position[chosen].logprob, tuple(pairs[:count])))
    return tuple(result)


def fitted(request: GenerateRequest, prompt: list[int], model: ModelLimits) -> GenerateRequest:
    """The request with the prompt that its media makes, and no more tokens than can follow it."""
    room = model.context_length - len(prompt)
    if room <= len(request.generated):
        raise ContextLengthError(
            f"With its media the prompt has {len(prompt)} tokens, which leaves no room in the "
            f"context of {model.context_length}. Send less media, or smaller.",
            "messages",
        )
    if request.inspection and (targets := request.inspection.targets):
        request = replace(request, max_tokens=min(request.max_tokens, len(targets)), grammar=None)
    return replace(request, prompt=tuple(prompt), max_tokens=min(request.max_tokens, room))


def check_request(request: GenerateRequest) -> None:
    """What vLLM cannot take, beyond what `worker.checks` refuses."""
    if request.max_tokens <= len(request.generated):
        raise RequestError("max_tokens leaves no room for another token.", "max_tokens")
    bias = request.sampling.logit_bias
    if len(bias) > MAX_LOGIT_BIAS or not all(map(math.isfinite, bias.values())):
        raise RequestError(f"logit_bias takes up to {MAX_LOGIT_BIAS} finite values.", "logit_bias")
