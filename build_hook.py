"""Puts the compiled CPU kernels into a wheel. Without a compiler the wheel is pure, and holds only their sources."""

import runpy
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BACKEND = "prefixq_engine/backends/cpu"


class Kernels(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # A checkout builds the one library that it needs on first use.
            return
        builder = runpy.run_path(str(Path(self.root, "workers", BACKEND, "build.py")))
        self._folder = tempfile.TemporaryDirectory()

        def build(instructions: str) -> Any:
            """With OpenMP, if the compiler has it."""
            folder = Path(self._folder.name)
            with suppress(builder["BuildError"]):
                return builder["build"](instructions, folder)
            path = builder["build"](instructions, folder, openmp=False)
            self.app.display_warning(f"the wheel's {instructions} kernels run on one thread, for lack of OpenMP")
            return path

        def add(instructions: str) -> None:
            try:
                path = build(instructions)
            except builder["BuildError"] as error:
                self.app.display_warning(f"the wheel has no {instructions} kernels: {error}")
                return
            build_data["force_include"][str(path)] = f"{BACKEND}/built/{path.name}"
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

        with ThreadPoolExecutor() as threads:
            list(threads.map(add, builder["instructions_of_machine"]()))
