"""Runs kernels that were compiled for Arm under qemu, behind the interface of a `Library`.

Python and torch stay on this processor. For each call, all memory that the arguments point to is copied into a file
that both processes map, and what the kernel has changed there is copied back.
"""

import ctypes
import mmap
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import pytest
import torch

from prefixq_engine.backends.cpu.library import Library, ffi, find_library, supported_instructions
from tests.support.programs import program

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
CALL = struct.Struct("64s32q4f")
"""As in call_kernels.c."""
SHARED_BYTES = 64 << 20


@contextmanager
def arm_library(path, processor):
    """Gives a `Library` that runs `path` on one of qemu's processors. Only memory that it sees made can be passed."""
    compiler, qemu = program(CROSS_COMPILER), program("qemu-aarch64")
    libc = Path(subprocess.check_output([compiler, "-print-file-name=libc.so.6"], text=True).strip()).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        caller, shared = Path(folder, "call_kernels"), Path(folder, "shared")
        subprocess.run([compiler, Path(__file__).with_name("call_kernels.c"), "-o", caller], check=True)
        command = [qemu, "-cpu", processor, "-L", libc.parents[1], caller, path, shared]
        with shared.open("w+b") as file:
            file.truncate(SHARED_BYTES)
            memory = mmap.mmap(file.fileno(), 0)
        with memory, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            library = Library(find_library(supported_instructions()[0]))
            library.kernels = EmulatedKernels(library.kernels, process, memory, Allocations(patch))
            yield library


class Allocations:
    """Notes the memory that a kernel may get a pointer to, since a pointer alone does not say where that ends."""

    def __init__(self, patch):
        self._owners = WeakValueDictionary()
        data_ptr, new, from_buffer = torch.Tensor.data_ptr, ffi.new, ffi.from_buffer

        def noting_data_ptr(tensor):
            storage = tensor.untyped_storage()
            self._owners[storage.data_ptr(), storage.nbytes()] = storage
            return data_ptr(tensor)

        def noting_new(*arguments):
            made = new(*arguments)
            self._owners[address_of(made), len(ffi.buffer(made))] = made
            return made

        def noting_from_buffer(kind, array):
            made = from_buffer(kind, array)
            self._owners[address_of(made), array.nbytes] = array
            return made

        patch.setattr(torch.Tensor, "data_ptr", noting_data_ptr)
        patch.setattr(ffi, "new", noting_new)
        patch.setattr(ffi, "from_buffer", noting_from_buffer)

    def around(self, address):
        """The start and size of the largest living allocation that holds `address`."""
        holding = [(start, size) for start, size in self._owners if start <= address < start + max(size, 1)]
        return max(holding, key=lambda allocation: allocation[1])


class Copies:
    """One call's allocations in the shared memory, which the emulated process sees at `base`."""

    def __init__(self, memory, base, allocations):
        self._memory, self._base, self._allocations = memory, base, allocations
        self._offsets = {}
        self._as_sent = {}
        self._end = CALL.size

    def send(self, pointer):
        """Copies what `pointer` leads to, also through structs, and returns it as the emulated process sees it."""
        address = address_of(pointer)
        if not address:
            return 0
        start, size = allocation = self._allocations.around(address)
        if allocation not in self._offsets:
            offset = self._offsets[allocation] = -(-self._end // 64) * 64 + start % 64
            self._end = offset + size
            self._memory[offset : offset + size] = ctypes.string_at(start, size)
            for place, inner in pointers_in(ffi.typeof(pointer).item, start, size):
                struct.pack_into("q", self._memory, offset + place - start, self.send(inner))
            self._as_sent[allocation] = self._memory[offset : offset + size]
        return self._base + self._offsets[allocation] + address - start

    def take_back(self):
        for (start, size), offset in self._offsets.items():
            now = self._memory[offset : offset + size]
            if now != self._as_sent[start, size]:
                ctypes.memmove(start, now, size)


class EmulatedKernels:
    """Has the functions and constants of `kernels.h`. `native` is any build of it, and only gives the declarations."""

    def __init__(self, native, process, memory, allocations):
        self._native, self._process, self._memory, self._allocations = native, process, memory, allocations
        self._base = self._read_number()

    def __getattr__(self, name):
        declared = getattr(self._native, name)
        return declared if isinstance(declared, int) else partial(self._call, name, ffi.typeof(declared))

    def _call(self, name, signature, *arguments):
        copies = Copies(self._memory, self._base, self._allocations)
        integers, floats = [], []
        for kind, argument in zip(signature.args, arguments, strict=True):
            if kind.kind == "pointer":
                integers.append(copies.send(argument))
            elif kind.cname == "float":
                floats.append(argument)
            else:
                integers.append(argument)
        CALL.pack_into(self._memory, 0, name.encode(), *padded(integers, 32), *padded(floats, 4))
        self._process.stdin.write(b"\n")
        result = self._read_number()
        copies.take_back()
        return None if signature.result.kind == "void" else result

    def _read_number(self):
        line = self._process.stdout.readline()
        assert line, f"qemu ended with the status {self._process.wait()}"
        return int(line)


def pointers_in(kind, start, size):
    """The place and the value of each pointer in the `size` bytes of values of a C type that lie at `start`."""
    if kind.kind not in ("pointer", "struct", "array"):
        return
    for place in range(start, start + size, ffi.sizeof(kind)):
        if kind.kind == "pointer":
            yield place, ffi.cast(ffi.getctype(kind, "*"), place)[0]
        elif kind.kind == "array":
            yield from pointers_in(kind.item, place, ffi.sizeof(kind))
        else:
            for _, field in kind.fields:
                yield from pointers_in(field.type, place + field.offset, ffi.sizeof(field.type))


def address_of(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def padded(numbers, length):
    return [*numbers, *[0] * (length - len(numbers))]
