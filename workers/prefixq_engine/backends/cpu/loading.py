"""Chooses the fastest kernels that build here and pass their checks."""

import logging
from functools import cache
from pathlib import Path

import torch

from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.cpu.build import BuildError, machine
from prefixq_engine.backends.cpu.invariance import CODEBOOK_DIGESTS, DIGESTS, codebook_digest, kernel_digest
from prefixq_engine.backends.cpu.library import Library, find_library, supported_instructions
from prefixq_engine.backends.reference import checks
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateSpace
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, Matrix, kept_type
from prefixq_engine.weights.sizes import quantised_bytes

log = logging.getLogger(__name__)


def load_cpu_backend(file: GGUFFile) -> tuple[CpuBackend | None, dict[str, str]]:
    """Returns the backend, if any kernels work, and the reason for each instruction set that was passed over."""
    failures = {}
    codebooks = any(tensor.type in CODEBOOK_TYPES for tensor in file.tensors.values())
    for instructions in supported_instructions():
        try:
            path = find_library(instructions)
            name = _check_library(path, instructions)
            if codebooks:
                name += _check_codebooks(path, instructions)
            library = Library(path)
            backend = CpuBackend(library, name, quantised_bytes(file), codebooks)
            _check_products(backend, file)
        except (BuildError, OSError, checks.Disagreement) as error:
            failures[instructions] = str(error)
        else:
            _warn_of_one_thread(library, instructions)
            return backend, failures
    return None, failures


def arithmetic_name(instructions: str) -> str:
    """The portable kernels give other bits on each kind of machine."""
    return f"portable_{machine()}" if instructions == "portable" else instructions


def _warn_of_one_thread(library: Library, instructions: str) -> None:
    if not library.kernels.has_openmp():
        log.warning(
            "the %s kernels run on one thread, because they could not be built or loaded with OpenMP; "
            "on Linux, install gcc, or libomp for clang, and restart",
            instructions,
        )


@cache
def _check_library(path: Path, instructions: str) -> str:
    """Raises Disagreement if it is wrong or not repeatable. Returns the name of its arithmetic.

    A build that gives other bits than those on record gets a name of its own. Its answers and checkpoints are then
    never taken for those of other workers.
    """
    library = Library(path)
    backend = CpuBackend(library, instructions)
    checks.check_attention(backend, KeyValues(6, 2, 64, window=120))
    checks.check_recurrence(backend, Recurrent(8, 4, 2, 16, 64))
    checks.check_recurrence(backend, StateSpace(8, 4, 4, 16, 70, groups=2))
    checks.check_norm(backend, 3, 64)
    checks.check_rotation(backend, 3, 64, 24)
    checks.check_functions(backend)

    name = arithmetic_name(instructions)
    digest = kernel_digest(library)
    if digest == DIGESTS.get(name):
        return name
    log.warning("this build of the %s kernels gives other bits than prefixq's own, so it has its own numerics", name)
    return f"{name}_{digest}"


def _check_codebooks(path: Path, instructions: str) -> str:
    """As `_check_library`, for the types with a codebook. Returns what to add to the name: nothing, as a rule."""
    name = arithmetic_name(instructions)
    digest = codebook_digest(Library(path))
    if digest == CODEBOOK_DIGESTS.get(name):
        return ""
    log.warning("the %s kernels give other bits for IQ weights than prefixq's own, so they get other numerics", name)
    return f"_{digest}"


def _check_products(backend: CpuBackend, file: GGUFFile) -> None:
    """On a few rows of each type that the model's matrices have."""
    matrices = (tensor for tensor in file.tensors.values() if len(tensor.shape) > 1 and tensor.shape[-2] >= 32)
    samples = {kept_type(tensor): Matrix.of(tensor)[:40] for tensor in matrices}
    for matrix in samples.values():
        weight = torch.from_numpy(matrix.dequantize())
        if weight.isfinite().all():  # Damaged weights are no fault of a kernel.
            checks.check_linear(backend, backend.linear(matrix), weight, rows=11)
