"""Which backend serves a model here."""

import logging
from functools import cache
from importlib.util import find_spec

import torch
from gguf import GGMLQuantizationType as Type

from prefixq_engine import machine
from prefixq_engine.backends import checks
from prefixq_engine.backends.backend import Backend
from prefixq_engine.backends.native import NativeBackend
from prefixq_engine.errors import ModelError
from prefixq_engine.kernels.gpu.card import LEAST_CAPABILITY, Card
from prefixq_engine.kernels.native.build import BuildError
from prefixq_engine.kernels.native.library import Library, find_library, supported_instructions
from prefixq_engine.models.registry import check_fits, kept_bytes, weight_bytes
from prefixq_engine.settings import EngineSettings
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix, kept_type

log = logging.getLogger(__name__)


def choose_backend(file: GGUFFile, settings: EngineSettings) -> Backend:
    """Refuses a model that cannot fit, before any of it is loaded."""
    torch.set_num_threads(settings.threads or min(torch.get_num_threads(), machine.cpu_quota() or 1 << 16))
    if card := find_card(settings.device):
        from prefixq_engine.backends.card_choice import backend_on  # Only a GPU needs Triton.

        return backend_on(card, file, settings)
    failures: dict[str, str] = {}
    backend = (None if settings.dtype == "float32" else _native(file, failures)) or Backend()
    for kernel, reason in failures.items():
        log.warning("the %s kernels cannot be used: %s. The model runs on %s", kernel, reason, backend.name)
    backend.fallbacks = failures
    native = isinstance(backend, NativeBackend)
    backend.weight_bytes = kept_bytes(file) if native else weight_bytes(file)
    check_fits(file, backend.weight_bytes, machine.memory_bytes(), "" if native else " once expanded to float32")
    return backend


def find_card(device: str) -> Card | None:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return None
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        problem = "this build of torch has no CUDA; install one that has"
    elif not torch.cuda.is_available():
        problem = "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    elif torch.cuda.get_device_capability() < LEAST_CAPABILITY:
        problem = f"{torch.cuda.get_device_name()} has no bfloat16; take a card from Ampere on"
    elif not find_spec("triton"):
        problem = "Triton is missing; install it"
    else:
        return Card()
    if device != "auto":
        raise ModelError(f"--device {device} cannot be used: {problem}, or use --device cpu")
    log.warning("the GPU is not used: %s", problem)
    return None


def _native(file: GGUFFile, failures: dict[str, str]) -> Backend | None:
    """With the best instructions whose kernels build, and agree with their twins on this model's types."""
    matrices = (tensor for tensor in file.tensors.values() if len(tensor.shape) > 1 and tensor.shape[-2] >= 32)
    samples: dict[Type, Matrix] = {kept_type(tensor): Matrix.of(tensor)[:40] for tensor in matrices}
    for instructions in supported_instructions():
        try:
            backend = NativeBackend(Library(find_library(instructions)), instructions)
            for matrix in samples.values():
                weight = torch.from_numpy(matrix.dequantize())
                if weight.isfinite().all():  # Damaged weights are no fault of a kernel.
                    checks.check_linear(backend, backend.linear(matrix), weight, rows=11)
            _check_steps(instructions)
        except (BuildError, OSError, checks.Disagreement) as error:
            failures[instructions] = str(error)
        else:
            return backend
    return None


@cache
def _check_steps(instructions: str) -> None:
    backend = NativeBackend(Library(find_library(instructions)), instructions)
    checks.check_attention(backend, KeyValues(6, 2, 64, window=120))
    checks.check_recurrence(backend, Recurrent(8, 4, 2, 16, 64))
    checks.check_norm(backend, 3, 64)
    checks.check_rotation(backend, 3, 64, 24)
