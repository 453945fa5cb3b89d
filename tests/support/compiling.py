"""What Triton would compile for a GPU, and the machine code that it makes of that."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.support.gpus import InterpretedGpu

ROOT = Path(__file__).parents[2]


def run_compiling(file, *arguments):
    """Runs a test's file as a program, since Triton interprets or compiles for a whole process. Returns its lines."""
    module = ".".join(Path(file).relative_to(ROOT).with_suffix("").parts)
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


class NotingGpu(InterpretedGpu):
    """Notes what Triton would compile for each launch, and runs nothing."""

    def __init__(self, target):
        super().__init__(capability=divmod(target, 10))
        self.target = GPUTarget("cuda", target, 32)
        self.variants = {}

    def launch(self, kernel, grid, *arguments, **constants):
        backend = make_backend(self.target)
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
        options, *rest = kernel._pack_args(backend, constants, *bound)
        if all(grid):
            self.variants[kernel.__name__, str(bound[1:])] = (ASTSource(kernel, *rest), options.__dict__)

    def compiled(self, only=None):
        """The name and the compiled code of each variant, or of those of one kernel."""
        for (name, _), (source, options) in self.variants.items():
            if only in (None, name):
                yield name, triton.compile(source, self.target, options)


def main_loop(compiled):
    """How often each operation occurs in the longest loop of a kernel's machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    operations = []
    labels = {}
    loops = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(operations)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", line):
            operations.append(instruction[1])
            jump = re.search(r"BRA.*(\.L_\w+)", line)
            if jump and jump[1] in labels:
                loops.append(operations[labels[jump[1]] :])
    return Counter(max(loops, key=len))
