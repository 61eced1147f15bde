"""The tensors of one step, under the names that llama.cpp gives them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from cluster.protocol.inspection import Inspection, Values

Tensors = Mapping[str, Values]

# Not a block's own: what spans the whole cache, and the first half of each norm.
_IN_BLOCK = re.compile(r"(?!kq[-_]|v_cont-|norm-)(\w+)-(\d+)")


def attention_name(layer: int) -> str:
    return f"kq_soft_max-{layer}"


def output_name(layer: int) -> str:
    return f"l_out-{layer}"


def wanted(inspection: Inspection, layers: Sequence[int]) -> Callable[[str], bool]:
    """Which tensors, by name, the inspection needs."""
    names: set[str] = set()
    if "attention" in inspection.outputs:
        names.update(map(attention_name, layers))
    if "hidden_states" in inspection.outputs:
        names.update(map(output_name, layers))
    whole_blocks = "hidden_states" in inspection.outputs and inspection.hidden_states_as == "all"

    @cache
    def is_wanted(name: str) -> bool:
        in_block = whole_blocks and _IN_BLOCK.fullmatch(name)
        return int(in_block[2]) in layers if in_block else name in names

    return is_wanted


def blocks(tensors: Tensors) -> dict[int, dict[str, Values]]:
    """Each layer's own tensors, flat, in the order in which they were computed."""
    found: dict[int, dict[str, Values]] = {}
    for name, values in tensors.items():
        if in_block := _IN_BLOCK.fullmatch(name):
            found.setdefault(int(in_block[2]), {})[in_block[1]] = values.ravel()
    return found


def weights(tensors: Tensors, layer: int) -> Values:
    """A layer's attention, as [head][cell of the cache]."""
    return tensors[attention_name(layer)][0, :, 0]
