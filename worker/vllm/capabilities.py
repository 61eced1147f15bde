"""What a vLLM replica offers: what its hooks and settings allow, less what fails a trial."""

import logging
from collections.abc import Set
from dataclasses import replace

from cluster.errors import EngineError, RequestError, UnavailableError
from cluster.protocol.engine import Capability, Engine, GenerateRequest, Sampling, TokenBatch
from cluster.protocol.grammar import is_best_effort
from cluster.protocol.inspection import Inspection
from worker.vllm.borrowed import Hook
from worker.vllm.logits_capture import OFFERS

logger = logging.getLogger(__name__)

_OF_HOOK = {
    Hook.MASKS: {Capability.GRAMMAR, Capability.EXACT_RESUME},
    Hook.LOGITS: {*OFFERS, Capability.MEDIA_INSPECTION, Capability.GRAMMAR_LOGPROBS},
}
# Shorter than a KV block, so that no trial leaves a prefix in the cache.
_PLAIN = GenerateRequest("trial", (10, 11), 1, Sampling(temperature=0))
_REFUSABLE = {
    Capability.MIN_P: replace(_PLAIN, sampling=Sampling(min_p=0.1)),
    Capability.LOGIT_BIAS: replace(_PLAIN, sampling=Sampling(logit_bias={10: 1})),
    Capability.PROMPT_LOGPROBS: replace(_PLAIN, prompt_logprobs=0),
}
_TOLERANCE = 0.1  # In logprob, between two runs of one prompt.


def expected(hooks: Set[Hook], can_capture: bool, has_adapters: bool) -> set[Capability]:
    capabilities = set(_REFUSABLE)
    if Hook.MASKS in hooks:
        capabilities |= _OF_HOOK[Hook.MASKS]
        if not can_capture:  # Then they are vLLM's own, over the allowed tokens.
            capabilities.add(Capability.GRAMMAR_LOGPROBS)
    if Hook.LOGITS in hooks and can_capture:
        capabilities |= _OF_HOOK[Hook.LOGITS]
    if Hook.ADAPTERS in hooks and has_adapters:
        capabilities.add(Capability.ADAPTERS)
    return capabilities


def within(request: GenerateRequest, offered: Set[Capability]) -> GenerateRequest:
    """A grammar that the client did not ask for must cost it neither an answer nor raw logprobs."""
    needed = Capability.GRAMMAR if request.logprobs is None else Capability.LOGITS
    if is_best_effort(request.grammar) and needed not in offered:
        return replace(request, grammar=None)
    return request


async def failing_trials(engine: Engine, speculates: bool) -> set[Capability]:
    """Of those that it expects to offer."""
    doubtful = {Capability.MIN_P, Capability.LOGIT_BIAS} if speculates else set()
    if Capability.ADAPTERS in (await engine.info()).capabilities:
        doubtful.add(Capability.PROMPT_LOGPROBS)  # Newer releases refuse them with a LoRA head.
    return await _failing_hooks(engine) | await _refused(engine, doubtful)


async def _failing_hooks(engine: Engine) -> set[Capability]:
    """A name can stay while vLLM stops using it. Only a request shows that a hook is in force."""
    offered = (await engine.info()).capabilities
    lost: set[Capability] = set()
    for hook, trial in (Hook.LOGITS, _try_logits), (Hook.MASKS, _try_masks):
        if _OF_HOOK[hook] <= offered:
            try:
                await trial(engine)
            except UnavailableError:
                raise
            except Exception as error:
                lost |= _OF_HOOK[hook] | _OF_HOOK[Hook.LOGITS]
                logger.warning("A trial failed, so on this replica %s: %s", hook.value, error)
    return lost


async def _refused(engine: Engine, doubtful: Set[Capability]) -> set[Capability]:
    """Which settings exclude each other changes between releases, so vLLM is asked."""
    lost = set()
    for capability in sorted(doubtful):
        try:
            await _collect(engine, _REFUSABLE[capability])
        except (EngineError, RequestError) as error:
            lost.add(capability)
            logger.warning("This replica does not offer %s. vLLM says: %s", capability, error)
    return lost


async def _try_masks(engine: Engine) -> None:
    """With a penalty, earlier output is forced through the mask. Any other token is an error."""
    sampling = Sampling(temperature=0, presence_penalty=1)
    await _collect(engine, replace(_PLAIN, max_tokens=3, sampling=sampling, generated=(12, 7)))


async def _try_logits(engine: Engine) -> None:
    """The captured row must give the best logprob that vLLM itself reports without a mask."""
    plain = replace(_PLAIN, logprobs=1)
    best, theirs = (await _collect(engine, plain))[0].logprobs[0].top[0]
    other = 12 if best != 12 else 7
    forced = replace(plain, inspection=Inspection(frozenset({"loss"}), (other,)))
    ours = (await _collect(engine, forced))[0].logprobs[0]
    # In a row that was captured after its mask, the forced token would be certain.
    if not (abs(ours.top[0][1] - theirs) < _TOLERANCE and ours.chosen < 0):
        raise EngineError("The captured logits are not the model's raw ones.")


async def _collect(engine: Engine, request: GenerateRequest) -> list[TokenBatch]:
    return [batch async for batch in engine.generate(request)]
