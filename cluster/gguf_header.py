"""The header of a GGUF file. `gguf.GGUFReader` makes an array of every token, which takes long."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from cluster.errors import ModelError

# The `struct` code of each fixed-size GGUFValueType.
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


def read_header(path: Path) -> dict[str, Any]:
    """The file's metadata, arrays left out. Raises ModelError unless the file is whole."""
    damaged = ModelError(f"{path} is cut short or damaged: delete it and download it again")
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(
                    f"{path} is not a GGUF file: name a .gguf file or a model's folder, "
                    "and run `git lfs pull` if it came from a clone"
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, size = _walk(_Cursor(data))
                if size > len(data):
                    raise damaged
                return metadata
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error
    except (struct.error, ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise damaged from error


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.offset = 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self.offset)
        self.offset += struct.calcsize(f"<{codes}")
        return values

    def string(self) -> str:
        (length,) = self.numbers("Q")
        (text,) = self.numbers(f"{length}s")
        return str(text, errors="replace")

    def skip_array(self) -> None:
        kind, count = self.numbers("IQ")
        if kind != GGUFValueType.STRING:
            self.offset += count * struct.calcsize(f"<{_CODES[kind]}")
            return
        for _ in range(count):
            self.offset += 8 + struct.unpack_from("<Q", self._data, self.offset)[0]


def _walk(cursor: _Cursor) -> tuple[dict[str, Any], int]:
    """The metadata, and the least size that a file with this header has."""
    _magic, _version, tensors, keys = cursor.numbers("IIQQ")
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key, (kind,) = cursor.string(), cursor.numbers("I")
        if not key:
            raise ValueError("a run of zeros")
        if kind == GGUFValueType.ARRAY:
            cursor.skip_array()
        elif kind == GGUFValueType.STRING:
            metadata[key] = cursor.string()
        else:
            (metadata[key],) = cursor.numbers(_CODES[kind])
    end = 0
    for _ in range(tensors):
        cursor.string()
        (rank,) = cursor.numbers("I")
        if not 1 <= rank <= 4:
            raise ValueError("not a tensor")
        *shape, kind, offset = cursor.numbers(f"{rank}QIQ")
        # llama.cpp may know a newer type than the gguf package: then only its start is checked.
        block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
        end = max(end, offset + math.prod(shape) // block * block_bytes)
    padding = -cursor.offset % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return metadata, cursor.offset + (padding + end if tensors else 0)
