"""Compiles the CPU kernels as the package is built."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGE = "worker/llamacpp/kernels"


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, _PACKAGE)
        build = runpy.run_path(str(package / "build.py"))["build"]
        if version == "editable":
            build(package)
            return
        # The source may be read-only. The folder lasts until the wheel is written.
        self._folder = tempfile.TemporaryDirectory()
        for library in build(Path(self._folder.name)):
            build_data["force_include"][str(library)] = f"{_PACKAGE}/{library.name}"
        build_data["pure_python"], build_data["infer_tag"] = False, True
