"""Prove the vLLM path on this machine, and write one report. Exits with 1 if anything fails."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import constants

from cluster.errors import ConfigError, ModelError, TokenyardError
from cluster.models.files import fetch
from tests.acceptance.machine import describe_machine, gpus
from tests.acceptance.parts import PARTS
from tests.acceptance.report import Report
from tests.acceptance.runner import run_part
from tests.acceptance.sizes import SIZES


def main():
    given = _arguments()
    parts = [PARTS[name] for name in dict.fromkeys(given.parts or PARTS)]
    models = sorted({model for part in parts for model in part.models})
    if given.fetch:
        for model in models:
            fetch(model, None, weights=True, progress=print)
        print(f"The models are in {constants.HF_HUB_CACHE}.")
        return 0
    size = SIZES[given.size or ("gpu" if gpus() else "cpu")]
    _check_ready(models, size)
    folder = given.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    report = Report.open(folder, size.name, describe_machine())
    for part in parts:
        report.parts.pop(part.name, None)
    report.save(folder)
    for name, result in _run(parts, size, folder):
        report.parts[name] = result
        report.save(folder)
        print(f"{name}: {result.counts} in {result.seconds} s", flush=True)
        if not result.passed:
            print(*_log_tail(folder / f"{name}.log"), sep="\n", flush=True)
    print(f"\n{report.summary(folder)}\nThe report is {folder / 'report.md'}.")
    return int(bool(report.failures(folder, [part.name for part in parts])))


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.acceptance", description=__doc__)
    names = ", ".join(PARTS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{names}. The default is all.")
    parser.add_argument("--fetch", action="store_true", help="only download the parts' models")
    parser.add_argument("--size", choices=SIZES, help="gpu where there is one, and otherwise cpu")
    parser.add_argument("--output", type=Path, default=Path("build/acceptance"), metavar="FOLDER")
    given = parser.parse_intermixed_args()
    for name in set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {name!r}: choose from {names}")
    return given


def _check_ready(models, size):
    """Without vLLM the tests would skip, and without a model fail only after minutes."""
    for module in "vllm", "pytest_asyncio", "pytest_timeout":
        if not find_spec(module):
            raise ConfigError(f"{module} is not installed: run make accept-fetch.")
    if size.aims_apply and not gpus():
        raise ConfigError("nvidia-smi lists no GPU: choose --size cpu or small.")
    constants.HF_HUB_OFFLINE = True
    for model in models:
        try:
            fetch(model, None, weights=True)
        except ModelError:
            raise ModelError(
                f"{model} is not in {constants.HF_HUB_CACHE}: run make accept-fetch, "
                "or this command with --fetch, where there is a network."
            ) from None


def _run(parts, size, folder):
    pool = ThreadPoolExecutor(1 if gpus() else size.parts_at_once)
    try:
        names = {pool.submit(run_part, part, size, folder): part.name for part in parts}
        for future in as_completed(names):
            yield names[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _log_tail(log):
    return (f"  {line}" for line in log.read_text(errors="replace").splitlines()[-150:])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (TokenyardError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
