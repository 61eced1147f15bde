"""A sequence that is ready for vLLM. It is submitted again if a pull for it is given up."""

import hashlib
from array import array
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any

from cluster.protocol.engine import GenerateRequest
from worker.vllm.sequence import VllmSequence


@dataclass(frozen=True, slots=True)
class Submission:
    llm: Any
    name: str
    prefix: GenerateRequest  # The router's request, cut down to what decides its prompt's cache.
    prompt: Mapping[str, Any]
    sequence: VllmSequence
    lora: Any
    for_peer: bool = False  # It only moves a prefix, and somebody's first token waits for it.

    @property
    def length(self) -> int:
        return len(self.sequence.prompt)

    @property
    def media_tokens(self) -> int:
        return self.length - len(self.prefix.prompt)

    @property
    def digest(self) -> bytes:
        """Two replicas may expand media differently, or have other weights for one adapter."""
        adapter = self.lora.lora_name if self.lora else ""
        ids = array("q", self.sequence.prompt).tobytes()
        return hashlib.sha256(f"{adapter}\n".encode() + ids).digest()

    def outputs(self, extra_args: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """vLLM merges the deltas that wait for a reader, and aborts when this is closed."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        rules = self.sequence.rules()
        parameters = SamplingParams(
            **self.sequence.sampling(),
            structured_outputs=StructuredOutputsParams(grammar=rules.pack()) if rules else None,
            output_kind=RequestOutputKind.DELTA,
            extra_args=extra_args,
            skip_clone=True,
        )
        outputs: AsyncGenerator[Any, None] = self.llm.generate(
            {**self.prompt, "prompt_token_ids": self.sequence.prompt},
            parameters,
            self.name,
            lora_request=self.lora,
            priority=-1 if self.for_peer else 0,
        )
        return outputs


def prefix_of(request: GenerateRequest, sequence: VllmSequence) -> GenerateRequest:
    return GenerateRequest(
        "prefix",
        request.prompt + sequence.skipped,
        max_tokens=1,
        cache_salt=request.cache_salt,
        keep_prefix=request.keep_prefix,
        media=request.media,
        adapter=request.adapter,
    )
