"""Finds or builds the library of kernels for an instruction set, and hands tensors to it.

`kernels/kernels.h` declares what the library has.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cffi
import torch
from torch import Tensor

from prefixq_engine.backends.cpu.build import (
    INSTRUCTION_SETS,
    SOURCES,
    BuildError,
    build,
    instructions_of_machine,
    library_name,
)
from prefixq_engine.backends.cpu.processor import processor_features
from prefixq_engine.machine import cache_folder

BUILT = Path(__file__).parent / "built"

ffi = cffi.FFI()
ffi.cdef((SOURCES / "kernels.h").read_text())
_POINTER_TYPES = {
    torch.float32: ffi.typeof("float *"),
    torch.float16: ffi.typeof("uint16_t *"),
    torch.int64: ffi.typeof("int64_t *"),
    torch.uint8: ffi.typeof("uint8_t *"),
}


class Library:
    """The kernels run on torch's own OpenMP threads, and without the GIL."""

    def __init__(self, path: Path) -> None:
        self.kernels: Any = ffi.dlopen(str(path))
        self.threads = torch.get_num_threads()
        _keep_freed_memory()

    def function(self, name: str) -> int:
        """The kernels' number for an elementwise function, such as "silu"."""
        number: int = getattr(self.kernels, name.upper())
        return number

    @contextmanager
    def observed(self, report: Callable[[Callable[[], Any]], None]) -> Iterator[None]:
        """Meanwhile, each call of a kernel is reported, as a function that makes it again."""
        kernels = self.kernels
        self.kernels = _ObservedKernels(kernels, report)
        try:
            yield
        finally:
            self.kernels = kernels


class _ObservedKernels:
    def __init__(self, kernels: Any, report: Callable[[Callable[[], Any]], None]) -> None:
        self._kernels = kernels
        self._report = report

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._kernels, name)
        return partial(self._call, member) if callable(member) else member

    def _call(self, kernel: Callable[..., Any], *args: Any) -> Any:
        call = partial(kernel, *args)
        self._report(call)
        return call()


def pointer(tensor: Tensor | None) -> Any:
    """Typed by the tensor's dtype, so that a kernel refuses a wrong one. The caller keeps the tensor alive."""
    return ffi.NULL if tensor is None else ffi.cast(_POINTER_TYPES[tensor.dtype], tensor.data_ptr())


def check_memory(status: int) -> None:
    """Raises MemoryError if the kernel that returned `status` could not allocate."""
    if status:
        raise MemoryError("a kernel cannot allocate memory")


def dense_rows(x: Tensor) -> Tensor:
    """The same numbers, with those of each row next to each other. It copies only if it must."""
    dense = x.stride(-1) == 1 and (x.dim() == 2 or x.stride(1) == x.shape[2])
    return x if dense else x.contiguous()


def supported_instructions() -> list[str]:
    """The instruction sets that this processor has, the fastest first."""
    features = processor_features()
    return [name for name in instructions_of_machine() if features.issuperset(INSTRUCTION_SETS[name].features)]


def find_library(instructions: str, more_flags: Sequence[str] = ()) -> Path:
    """A wheel that was built with a compiler has the library. Otherwise this builds it, or raises BuildError.

    It is one without OpenMP only if one with OpenMP cannot be built or loaded.
    """
    with suppress(BuildError, OSError):
        path = _find_or_build(instructions, more_flags, openmp=True)
        ctypes.CDLL(str(path))  # This fails if OpenMP's own library is missing.
        return path
    return _find_or_build(instructions, more_flags, openmp=False)


def _find_or_build(instructions: str, more_flags: Sequence[str], *, openmp: bool) -> Path:
    folders = (BUILT, cache_folder() / "kernels")
    name = library_name(instructions, more_flags, openmp=openmp)
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    for folder in folders:
        with suppress(OSError):
            return build(instructions, folder, more_flags, openmp=openmp)
    raise BuildError(f"{folders[-1]} cannot be written")


def _keep_freed_memory() -> None:
    """glibc would hand a step's activations back to the system, and each layer would pay for fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # Other C libraries have no such knob.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
