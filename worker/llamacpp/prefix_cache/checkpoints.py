"""Where a prompt's state is worth saving: at the ends of messages, where later prompts differ."""

from collections.abc import Collection
from itertools import pairwise

# Fewer tokens than this are computed in less time than a state takes to save.
LEAST_TOKENS = 32
# The control tokens that end one message and begin the next lie closer together than this. So do
# those of a generation prompt, which the next turn's history may write differently.
_LEAST_TEXT = 8
_SPACING = 1024


def checkpoints(tokens: list[int], control_ids: Collection[int]) -> list[int]:
    """The first message, the last, and some between. In plain text, the whole prompt."""
    marks = [index for index, token in enumerate(tokens) if token in control_ids]
    ends = [b for a, b in pairwise([-1, *marks]) if b - a > _LEAST_TEXT and b >= LEAST_TOKENS]
    last = len(tokens) - 1  # A prompt's last token is always computed.
    if last - max(ends, default=0) >= LEAST_TOKENS:
        ends.append(last)
        ends, kept = ends[:-2], ends[-2:]
    else:
        ends, kept = ends[:-1], ends[-1:]
    spaced = ends[:1]
    for end in ends:
        if end - spaced[-1] >= _SPACING:
            spaced.append(end)
    return spaced + kept
