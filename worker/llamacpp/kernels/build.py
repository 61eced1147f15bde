"""Compiles the libraries. It runs as the package is built, so it imports nothing of ours.

Each instruction set has a library of its own. In a common one, the linker could keep the AVX-512
copy of a function from the standard library for all.
"""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")

_PORTABLE = ("cpu.cpp", "sampling.cpp")  # The sources that build for any CPU.
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mpopcnt", "-ffp-contract=fast")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
_FLAGS = {"avx512": _AVX512, "avx2": _AVX2, "portable": ()}
_COMMON = ("-std=c++17", "-O2", "-fno-strict-aliasing", "-fvisibility=hidden", "-fPIC", "-shared")


def file_name(library: str) -> str:
    return f"libtokenyard-{library}.so"


def libraries() -> list[str]:
    """Those that this kind of machine gets."""
    is_x86_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return list(_FLAGS) if is_x86_linux else ["portable"]


def build(folder: Path, flags: Sequence[str] = ()) -> list[Path]:
    """Compile into `folder` each library that is not up to date there."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda library: _compile(library, folder, flags), libraries()))


def _compile(library: str, folder: Path, flags: Sequence[str]) -> Path:
    target = folder / file_name(library)
    changed = max(path.stat().st_mtime for path in (Path(__file__), *SOURCES.iterdir()))
    if target.exists() and target.stat().st_mtime > changed:
        return target
    sources = _PORTABLE if library == "portable" else sorted(p.name for p in SOURCES.glob("*.cpp"))
    # As one translation unit, the headers are parsed once.
    unit = "".join(f'#include "{source}"\n' for source in sources)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    options = [*_COMMON, *_FLAGS[library], *flags, f"-I{SOURCES}"]
    partial = target.with_name(f"{os.getpid()}-{target.name}")  # Two installs may share a clone.
    command = [*compiler, *options, "-x", "c++", "-", "-o", str(partial), "-ldl"]
    subprocess.run(command, input=unit, text=True, check=True)
    return partial.replace(target)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    build(Path(sys.argv[1]), sys.argv[2:])
