"""Run one part in a pytest of its own, offline and against the clock."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from xml.etree import ElementTree

from tests.acceptance.machine import gpus
from tests.acceptance.processes import GRACE_S, running
from tests.acceptance.report import Check, PartResult
from tests.acceptance.sizes import FOLDER_VARIABLE, SIZE_VARIABLE
from tests.serving import ROOT

_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def run_part(part, size, folder):
    log, junit = folder / f"{part.name}.log", folder / f"{part.name}.xml"
    junit.unlink(missing_ok=True)
    files = [path for glob in part.files for path in _matching(glob)]
    command = [sys.executable, "-m", "pytest", "-v", "-k", part.keyword, *files]
    # The part's own limit is the only one, as a first start on a GPU compiles for minutes.
    command += [f"--junitxml={junit}", "-p", "no:cacheprovider", "--timeout=0"]
    began, start, status = datetime.now(UTC), time.monotonic(), None
    with (
        running(command, log, _environment(size, folder), cwd=ROOT) as process,
        suppress(subprocess.TimeoutExpired),
    ):
        status = process.wait(size.limit_s - GRACE_S - 10)
    checks = _read_checks(junit)
    if problem := _problem(status, checks, size):
        checks.append(Check("the part as a whole", "failed", f"{problem}: see {log.name}"))
    return PartResult(f"{began:%Y-%m-%d %H:%M} UTC", round(time.monotonic() - start), checks)


def _matching(glob):
    # pytest then reports a glob that matches nothing. Given no file, it would run every test.
    return sorted((ROOT / "tests").glob(glob)) or [ROOT / "tests" / glob]


def _environment(size, folder):
    # Ray's processes have another working directory.
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    # On the CPU build, Ray would give our engine one thread and the peer's would take every core.
    threads = {} if gpus() else {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    return os.environ | {
        **threads,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *map(os.path.abspath, paths)]),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        SIZE_VARIABLE: size.name,
        FOLDER_VARIABLE: str(folder),
    }


def _problem(status, checks, size):
    outcomes = {check.outcome for check in checks}
    if status is None:
        return f"it did not end within {size.limit_s:g} s"
    if "failed" in outcomes:
        return None
    if status:
        return f"pytest exited with {status}"
    return None if "passed" in outcomes else "no check ran"


def _read_checks(junit):
    try:
        cases = ElementTree.parse(junit).iterfind(".//testcase[@name]")
    except (OSError, ElementTree.ParseError):
        return []
    return [_check(case) for case in cases]


def _check(case):
    module = case.get("classname", "").rpartition(".")[2]
    name = f"{module}::{case.get('name')}".removeprefix("::")
    for tag, outcome in _OUTCOMES.items():
        if (found := case.find(tag)) is not None:
            return Check(name, outcome, " ".join(found.get("message", "").split())[:300])
    return Check(name, "passed")
