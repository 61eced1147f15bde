"""What a step costs, for deciding how long drafts are. Only speed depends on it."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class CostModel:
    """The unit is the time in which one more token passes through the weights."""

    step: float = 4  # Whatever its tokens: mostly reading the weights.
    # The length at which a token's attention costs as much as its weights.
    deep: float = math.inf

    @classmethod
    def of(cls, weights: int, layers: int, width: int, *, own_kernels: bool) -> Self:
        # Measured. The second is how many weights cost as much as attention to one cell does, for
        # each dimension of a layer.
        step, weights_per_cell = (10, 5) if own_kernels else (4, 21)
        return cls(step, weights / (weights_per_cell * layers * width))

    def token(self, length: int) -> float:
        """One more token, in a sequence of that length."""
        return 1 + length / self.deep
