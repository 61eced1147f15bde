"""The console's modules declare or import every name that they use."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.serving import ROOT

CONSOLE = ROOT / "router/api/console"

needs_oxlint = pytest.mark.skipif(not shutil.which("oxlint"), reason="oxlint is not on the PATH")


def lint(folder):
    command = ["oxlint", "--config", Path(__file__).with_name("oxlint.json"), "--format=unix", "."]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@needs_oxlint
def test_every_name_is_defined():
    result = lint(CONSOLE)
    assert result.returncode == 0, result.stdout


@needs_oxlint
@pytest.mark.parametrize(
    ("slip", "rule"),
    [
        ("export const late = () => hint('');", "no-undef"),
        ("import { furnish } from './dom.js'; furnish();", "import(named)"),
        ("import './main.js';", "no-cycle"),
    ],
)
def test_the_linter_sees_a_slip(tmp_path, slip, rule):
    copy = shutil.copytree(CONSOLE, tmp_path / "console")
    with (copy / "tabs.js").open("a") as module:
        module.write(slip)
    result = lint(copy)
    assert result.returncode == 1
    assert rule in result.stdout


async def test_the_page_reaches_every_module_and_no_other_file_without_a_key(serve, keys):
    server = await serve(keys)
    wanted = set(re.findall(r'src="console/(.*?)"', (await server.http.get("/console")).text))
    served = set()
    while wanted := wanted - served:
        served.add(name := wanted.pop())
        reply = (await server.http.get(f"/console/{name}")).raise_for_status()
        assert reply.headers["content-type"].startswith("text/javascript")
        wanted |= {path.removeprefix("./") for path in re.findall(r' from "(.*)";', reply.text)}
    assert served == {path.name for path in CONSOLE.glob("*.js")}
    assert (await server.http.get("/console/absent.js")).status_code == 404
    assert (await server.http.get("/console/page.py")).status_code == 401
