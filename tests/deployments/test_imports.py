"""What each process imports, and from where."""

import subprocess
import sys

from tests.serving import ROOT


def test_ray_is_not_imported_before_its_environment_is_set():
    modules = "serve", "launch", "request_log", "target", "check"
    imports = "; ".join(f"import deployments.cli.{name}" for name in modules)
    code = f"import sys; {imports}, deployments.checking; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
