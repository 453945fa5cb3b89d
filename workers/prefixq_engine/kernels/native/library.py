"""Finds or builds the library of kernels for an instruction set, and calls into it."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from prefixq_engine.kernels.native.build import INSTRUCTION_SETS, SOURCES, BuildError, build, library_name
from prefixq_engine.weights.source import cache_folder

SIGNATURES = {
    "multiply": "ppipiipiipi",
    "read_rows": "ppipi",
    "attend": "piiiifppiipippipi",
    "store": "piiiipipii",
    "delta_rule": "pipipippiiippipi",
    "rms_norm": "piiiipifpi",
    "rotate": "piiiipii",
}
TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}


class Library:
    """It runs on torch's own OpenMP threads, and without the GIL."""

    def __init__(self, path: Path) -> None:
        loaded = ctypes.CDLL(str(path))
        self._functions = {name: loaded[name] for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = [TYPES[letter] for letter in SIGNATURES[name]]
        _keep_freed_memory()
        self.threads = torch.get_num_threads()

    def call(self, name: str, *arguments: object) -> None:
        if self._functions[name](*arguments):
            raise MemoryError(f"the kernel {name} cannot allocate memory")


def supported_instructions() -> list[str]:
    """The fastest first."""
    flags = None
    with suppress(OSError):
        flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [name for name, needed in INSTRUCTION_SETS.items() if set(needed) <= set(flags[1].split() if flags else ())]


def find_library(instructions: str) -> Path:
    """A wheel brings its libraries, if it was built with a compiler. Otherwise one is built on first use."""
    folders = (SOURCES / "built", cache_folder() / "kernels")
    for folder in folders:
        if (path := folder / library_name(instructions)).exists():
            return path
    for folder in folders:
        with suppress(OSError):
            return build(instructions, folder)
    raise BuildError(f"{folders[-1]} cannot be written")


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """The same numbers, with those of each row next to each other."""
    assert x.dtype == torch.float32
    dense = x.stride(-1) == 1 and (x.dim() == 2 or x.stride(1) == x.shape[2])
    return x if dense else x.contiguous()


def _keep_freed_memory() -> None:
    """glibc would hand a step's activations back to the system, and each layer would pay for fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # Other C libraries have no such knob.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
