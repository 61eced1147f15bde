"""What a client asks for, whichever API it spoke."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.protocol.inspection import Inspection
from router.types.conversation import Constraint, Conversation, ToolChoice

MAX_SEQUENCES = 128  # Prompts times choices, in one request.

Prompt = Conversation | str | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Task:
    prompts: tuple[Prompt, ...]
    n: int = 1
    best_of: int | None = None  # Generate so many for each prompt, and give the likeliest n.
    max_tokens: int | None = None  # None runs to the end of the context.
    context_length: int | None = None  # For prompt and answer, if it is less than the model's.
    # The fields of `Sampling` that the client set. The model's defaults fill in the rest.
    sampling: Mapping[str, float] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None  # Reported apart from the answer, unlike those of `echo`.
    every_token: bool = False  # Logprobs also for hidden tokens and those of a stop string.
    confidence: bool = False  # Beside each token's logprob, so `logprobs` must be set too.
    inspection: Inspection | None = None
    lead_in: tuple[int, ...] = ()  # An inspection's unreported targets, which follow the prompt.
    echo: bool = False
    skip_special_tokens: bool = True
    cache_prompt: bool = True
    cache_salt: str | None = None  # Shares caches only with the tenant's requests that have it too.
    tokens_per_delta: int | None = None  # None passes on whatever the engine has ready.
    last_tokens: int | None = None  # Keep only so many of a raw prompt's tokens.
    truncate_turns: bool = False  # Drop a conversation's oldest turns until it fits the context.
    constraint: Constraint | None = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    stream_tool_arguments: bool | None = False  # None leaves it to the model's configuration.
    omitted: tuple[str, ...] = ()  # What the request has and the model does not get, for a header.

    def lowered_by(self, ceiling: int | None) -> int | None:
        """The ceiling, if the task asks for more. An inspection's targets are not generated."""
        if ceiling is None or (self.inspection and self.inspection.targets):
            return None
        return ceiling if self.max_tokens is None or self.max_tokens > ceiling else None

    @property
    def conversation(self) -> Conversation:
        """Of a chat, which has just one prompt."""
        (prompt,) = self.prompts
        assert isinstance(prompt, Conversation)
        return prompt
