"""Runs the real `helm` on the chart."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.serving import ROOT

CHART = ROOT / "helm/tokenyard"
EXAMPLES = {"default": {}} | {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(ROOT.glob("helm/examples/*.yaml"))
}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def helm(*args, values=None):
    command = ["helm", *map(str, args), *(() if values is None else ("--values", "-"))]
    given = json.dumps(values)
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=120)


def render(values):
    result = helm("template", "yard", CHART, values=values)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def only(documents, kind):
    (found,) = (document for document in documents if document["kind"] == kind)
    return found


def service_of(values):
    return only(render(values), "RayService")["spec"]


def groups_of(service):
    return {group["groupName"]: group for group in service["rayClusterConfig"]["workerGroupSpecs"]}


def config_of(service):
    (launcher,) = yaml.safe_load(service["serveConfigV2"])["applications"]
    return launcher["deployments"][0]["user_config"]


def model(name, *pools, **rest):
    return {"name": name, "source": f"acme/{name}", "pools": list(pools) or None, **rest}
