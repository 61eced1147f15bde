"""What to send. The same seed gives every server the same requests."""

import random
from dataclasses import dataclass
from typing import Any

from cluster.errors import ConfigError

# Common words, which most tokenizers keep as one token each.
_WORDS = (  # noqa: SIM905
    "river stone light market window garden paper winter music table horse mountain letter city "
    "bread island engine forest silver doctor bridge summer animal school coffee number village "
    "ocean story clock field train house water green small early quiet build carry find keep open"
).split()


@dataclass(frozen=True, slots=True)
class Workload:
    levels: tuple[int, ...] = (1, 16)  # Streams open at once.
    requests: int | None = None  # At each level of each round.
    rounds: int = 3
    prompt_words: int = 64
    output_tokens: int = 64
    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.requests is not None and self.requests < max(self.levels):
            raise ConfigError(
                f"{self.requests} requests cannot keep {max(self.levels)} streams busy. "
                "Raise --requests."
            )

    def requests_at(self, level: int) -> int:
        return self.requests or max(4, 2 * level)

    def body(self, name: str) -> dict[str, Any]:
        """The request of that name. No two names share a prompt, so a prefix cache cannot help."""
        rng = random.Random(f"{self.seed}/{name}")
        words = " ".join(rng.choices(_WORDS, k=self.prompt_words))
        prompt = f"{rng.randrange(10**9)}. Write a long story with these words: {words}"
        # Spelled out, because servers differ in their defaults and so in the cost of sampling.
        cuts = {"top_k": 40, "top_p": 0.95, "min_p": 0.0} if self.temperature else {}
        return {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "temperature": self.temperature,
            **cuts,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
