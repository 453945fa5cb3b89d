"""Compiles the kernels into a library for each instruction set. The wheel's build runs this file by itself."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "kernels"
FLAGS = (
    *("-O3", "-std=gnu11", "-fPIC", "-shared", "-Wno-psabi"),
    # The compiler may neither reorder sums nor fuse a multiplication with an addition, whatever CC says.
    *("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"),
)


class InstructionSet(NamedTuple):
    machine: str | None
    """As `machine` names it, or None for any."""
    features: tuple[str, ...] = ()
    """What the processor must have, as Linux names it."""
    flags: tuple[str, ...] = ()


def _x86(*features: str) -> InstructionSet:
    flags = tuple(f"-m{feature.replace('_', '')}" for feature in features)
    return InstructionSet("x86_64", features, flags)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# GCC would otherwise move a tile's loads so early that its sums no longer fit the registers. Clang ignores that flag.
_NEON_FLAGS = ("-march=armv8.2-a+dotprod", "-DNEON", "-fno-schedule-insns")
INSTRUCTION_SETS = {
    "avx512_vnni": _x86(*_AVX512, "avx512_vnni"),
    "avx_vnni": _x86(*_AVX2, "avx_vnni"),
    "avx512": _x86(*_AVX512),
    "avx2": _x86(*_AVX2),
    "neon_dotprod": InstructionSet("aarch64", ("asimddp",), _NEON_FLAGS),
    "portable": InstructionSet(None),
}
"""The fastest first."""


class BuildError(Exception):
    """The message says why there is no library."""


def machine() -> str:
    """The kind of processor, as Linux names it."""
    name = platform.machine()
    return "aarch64" if name == "arm64" else name


def instructions_of_machine() -> list[str]:
    """The instruction sets that processors of this kind may have, the fastest first."""
    return [name for name, each in INSTRUCTION_SETS.items() if each.machine in (None, machine())]


def library_name(instructions: str, more_flags: Sequence[str] = (), *, openmp: bool = True) -> str:
    """The name changes with the sources and the flags, so that no stale library is ever loaded."""
    digest = hashlib.sha256(repr((_flags(instructions, more_flags, openmp), machine())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:16]}.so"


def build(instructions: str, folder: Path, more_flags: Sequence[str] = (), *, openmp: bool = True) -> Path:
    """Returns the new library. Raises BuildError if it does not compile, and OSError if `folder` cannot be written."""
    flags = _flags(instructions, more_flags, openmp)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, library_name(instructions, more_flags, openmp=openmp))
        if openmp:  # With the smallest file, a compiler that lacks OpenMP's library fails at once and not at the end.
            _compile(flags, [SOURCES / "threads.c"], built)
        _compile(flags, sorted(SOURCES.glob("*.c")), built)
        return built.replace(folder / built.name)


def _flags(instructions: str, more_flags: Sequence[str], openmp: bool) -> list[str]:
    return [*FLAGS, *(_openmp_flags() if openmp else []), *INSTRUCTION_SETS[instructions].flags, *more_flags]


def _openmp_flags() -> list[str]:
    """On macOS, the kernels link to no OpenMP library, and find the one that torch has loaded.

    Apple's compiler has none and refuses a plain -fopenmp, and a second one beside torch's would end the process.
    """
    if platform.system() == "Darwin":
        return ["-Xclang", "-fopenmp", "-undefined", "dynamic_lookup"]
    return ["-fopenmp"]


def _compile(flags: Sequence[str], sources: Sequence[Path], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *flags, *map(str, sources), "-o", str(library), "-lm"]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        raise BuildError(f"there is no C compiler ({compiler[0]})") from None
    if result.returncode:
        errors = (line for line in result.stderr.splitlines() if "error" in line)
        raise BuildError(f"{compiler[0]} failed: {next(errors, 'it gave no reason')[:300]}")
