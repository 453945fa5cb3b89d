"""Which backend serves a model here."""

import logging
from importlib.util import find_spec

import torch

from prefixq_engine import machine
from prefixq_engine.backends.cpu.step_limits import step_limits
from prefixq_engine.backends.cuda.gpu import LEAST_CAPABILITY, Gpu
from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes
from prefixq_engine.settings import DefaultLimits, EngineSettings, device_names
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.sizes import float32_bytes

log = logging.getLogger(__name__)


def choose_backend(file: GGUFFile, settings: EngineSettings) -> Backend:
    """Also sets torch's threads. Raises ModelError for a model that cannot fit, before any of it is loaded."""
    torch.set_num_threads(settings.threads or _usable_cores())
    if gpus := [gpu for name in device_names(settings.device) if (gpu := find_gpu(name))]:
        from prefixq_engine.backends.cuda.loading import load_cuda_backend  # Only a GPU needs Triton.

        return load_cuda_backend(gpus, file, settings)

    tuned = None
    failures: dict[str, str] = {}
    if settings.dtype != "float32":
        from prefixq_engine.backends.cpu.loading import load_cpu_backend  # Only these kernels need cffi.

        tuned, failures = load_cpu_backend(file)
    backend = tuned or ReferenceBackend(weight_bytes=float32_bytes(file))
    for kernels, reason in failures.items():
        log.warning("the %s kernels cannot be used: %s. The model runs on %s", kernels, reason, backend.name)
        backend.note_fallback(kernels, reason)
    if backend.weight_bytes > machine.memory_bytes():
        needed = format_bytes(backend.weight_bytes) + ("" if tuned else " once expanded to float32")
        raise ModelError(
            f"{file.paths[0]} needs {needed}, and there are {format_bytes(machine.memory_bytes())} of memory; "
            "use a smaller model or quantisation"
        )
    if tuned and settings.limits == DefaultLimits():
        spare_bytes = machine.memory_bytes() - tuned.weight_bytes - (settings.cache_memory or 0)
        tuned.limits = step_limits(file, spare_bytes)
    return backend


def _usable_cores() -> int:
    return min(torch.get_num_threads(), machine.usable_cores())


def find_gpu(device: str) -> Gpu | None:
    """`device` is one of `device_names`. Raises ModelError if it names a GPU that cannot be had."""
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return None
    index = int(device.removeprefix("cuda:")) if device.startswith("cuda:") else None
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        problem = "this build of torch has no CUDA; install one that has"
    elif not torch.cuda.is_available():
        problem = "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    elif index is not None and index >= torch.cuda.device_count():
        problem = f"torch finds only the GPUs 0 to {torch.cuda.device_count() - 1}; check CUDA_VISIBLE_DEVICES"
    elif torch.cuda.get_device_capability(index) < LEAST_CAPABILITY:
        problem = f"{torch.cuda.get_device_name(index)} has no bfloat16; take a GPU from Ampere on"
    elif not find_spec("triton"):
        problem = "Triton is missing; install it"
    else:
        return Gpu(index)
    if device != "auto":
        raise ModelError(f"--device {device} cannot be used: {problem}, or use --device cpu")
    log.warning("the GPU is not used: %s", problem)
    return None
