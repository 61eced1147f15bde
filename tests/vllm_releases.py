"""Look up all that we borrow from vLLM in its real wheels. This needs no GPU and installs nothing.

python -m tests.vllm_releases               # the oldest and newest that pyproject.toml allows
python -m tests.vllm_releases 0.37.0 a.whl  # these releases or wheels
"""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

from worker.vllm.borrowed import BORROWED, Borrowed, Hook
from worker.vllm.source import Source, version_of

# This went in 0.34. A check that cannot tell so from the real wheels proves nothing by passing.
CANARY = Borrowed(Hook.LOGITS, "vllm.v1.worker.gpu_worker:Worker", ("use_v2_model_runner",))


def oldest_and_newest():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = map(Requirement, project["optional-dependencies"]["cuda"])
    (allowed,) = (it.specifier for it in extras if it.name == "vllm")
    (oldest,) = (it.version for it in allowed if it.operator == ">=")
    return [f"=={oldest}", str(allowed)]


def download(specifier, folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    subprocess.run([*command, "--only-binary=:all:", "-d", folder, f"vllm{specifier}"], check=True)
    (wheel,) = Path(folder).glob("*.whl")
    return wheel


def fits(wheel):
    release = wheel.name.split("-")[1]
    version = version_of(release)
    with zipfile.ZipFile(wheel) as archive:
        source = Source(zipfile.Path(archive))
        misfits = source.misfits(BORROWED, version)
        canary_is_gone = bool(source.misfits([CANARY], version))
    problems = [f"{hook.name.lower()}: {it}" for hook in misfits for it in misfits[hook]]
    if canary_is_gone != (version >= (0, 34)):
        problems.append("the check is wrong about use_v2_model_runner")
    count = sum(len(row.names) for row in BORROWED if row.applies_to(version))
    print(f"vLLM {release}: {count} names, {len(problems)} problems", *problems, sep="\n  ")
    return not problems


def main(wanted):
    results = []
    for item in [it if it.endswith(".whl") else f"=={it}" for it in wanted] or oldest_and_newest():
        with TemporaryDirectory() as folder:
            results.append(fits(Path(item) if item.endswith(".whl") else download(item, folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
