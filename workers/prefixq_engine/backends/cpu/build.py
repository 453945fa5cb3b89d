"""Compiles the kernels into a library for each instruction set. The wheel's build runs this file by itself."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "kernels"
FLAGS = (
    *("-O3", "-std=gnu11", "-fPIC", "-shared", "-fopenmp", "-Wno-psabi"),
    # The compiler may neither reorder sums nor fuse a multiplication with an addition, whatever CC says.
    *("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"),
)

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
X86_SETS = {
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx_vnni": (*_AVX2, "avx_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
}
INSTRUCTION_SETS = (X86_SETS if platform.machine() == "x86_64" else {}) | {"portable": ()}
"""The fastest first, each with the features that it needs, as Linux names them."""


class BuildError(Exception):
    """The message says why there is no library."""


def library_name(instructions: str, more_flags: Sequence[str] = ()) -> str:
    """The name changes with the sources and the flags, so that no stale library is ever loaded."""
    digest = hashlib.sha256(repr((FLAGS, INSTRUCTION_SETS[instructions], platform.machine(), *more_flags)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:16]}.so"


def build(instructions: str, folder: Path, more_flags: Sequence[str] = ()) -> Path:
    """Returns the new library. Raises BuildError if it does not compile, and OSError if `folder` cannot be written."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    features = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instructions]]
    sources = [str(path) for path in sorted(SOURCES.glob("*.c"))]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, library_name(instructions, more_flags))
        command = [*compiler, *FLAGS, *features, *more_flags, *sources, "-o", str(built), "-lm"]
        try:
            result = subprocess.run(command, capture_output=True, text=True)
        except OSError:
            raise BuildError(f"there is no C compiler ({compiler[0]})") from None
        if result.returncode:
            errors = (line for line in result.stderr.splitlines() if "error" in line)
            raise BuildError(f"{compiler[0]} failed: {next(errors, 'it gave no reason')[:300]}")
        return built.replace(folder / built.name)
