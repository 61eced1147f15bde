"""Which of the files beside a GGUF model is its projector, going by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

_NOT_OF_THE_NAME = re.compile(
    r"(?<![a-z0-9])"
    r"(mmproj|ggml|text|model|gguf|ud|i1|(bf|fp?)(16|32)|[it]?q\d(_[a-z0-9]+)*|\d{5}-of-\d{5})"
    r"(?![a-z0-9])"
)
_PREFERRED = ("(?<!b)fp?16", "q8_0", "bf16", "")


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in PurePosixPath(name).name.lower()


def choose_projector(model: str, names: Collection[str], *, in_repo: bool) -> str | None:
    """One that is named after the model, or else one that can belong to no other model.

    A folder may be a heap of downloads, so there a projector with another model's name is not it.
    """
    folders = PurePosixPath(model).parents
    near = [name for name in names if PurePosixPath(name).parent in folders]
    projectors = sorted(filter(is_projector, near))
    found = [name for name in projectors if _family(name) == _family(model)]
    models = {_family(name) for name in near if name.endswith(".gguf") and not is_projector(name)}
    if not found and (in_repo or len(models) == 1):
        found = [name for name in projectors if not _family(name)]
    if not found and in_repo and len(models) == 1:
        found = projectors
    return best_projector(found) if found else None


def best_projector(names: Collection[str]) -> str:
    """The nearest to the model, and then the one whose precision suits a CPU best."""

    def rank(name: str) -> tuple[int, int, str]:
        kind = next(n for n, pattern in enumerate(_PREFERRED) if re.search(pattern, name.lower()))
        return -name.count("/"), kind, name

    return min(names, key=rank)


def _family(name: str) -> str:
    """What the files of one model have in common, whatever their precision."""
    return re.sub(r"[\W_]", "", _NOT_OF_THE_NAME.sub("", PurePosixPath(name).name.lower()))
