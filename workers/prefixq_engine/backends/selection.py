"""Which backend serves a model here."""

import logging
from importlib.util import find_spec

import torch

from prefixq_engine import machine
from prefixq_engine.backends.cuda.gpu import LEAST_CAPABILITY, Gpu
from prefixq_engine.backends.reference.backend import Backend
from prefixq_engine.errors import ModelError
from prefixq_engine.models.registry import check_fits, kept_bytes, weight_bytes
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import GGUFFile

log = logging.getLogger(__name__)


def choose_backend(file: GGUFFile, settings: EngineSettings) -> Backend:
    """Refuses a model that cannot fit, before any of it is loaded."""
    torch.set_num_threads(settings.threads or min(torch.get_num_threads(), machine.cpu_quota() or 1 << 16))
    if gpu := find_gpu(settings.device):
        from prefixq_engine.backends.cuda.loading import backend_on  # Only a GPU needs Triton.

        return backend_on(gpu, file, settings)
    tuned, failures = None, dict[str, str]()
    if settings.dtype != "float32":
        from prefixq_engine.backends.cpu.loading import load_cpu_backend  # Only these kernels need cffi.

        tuned, failures = load_cpu_backend(file)
    backend = tuned or Backend()
    for kernel, reason in failures.items():
        log.warning("the %s kernels cannot be used: %s. The model runs on %s", kernel, reason, backend.name)
    backend.fallbacks = failures
    native = tuned is not None
    backend.weight_bytes = kept_bytes(file) if native else weight_bytes(file)
    check_fits(file, backend.weight_bytes, machine.memory_bytes(), "" if native else " once expanded to float32")
    return backend


def find_gpu(device: str) -> Gpu | None:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return None
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        problem = "this build of torch has no CUDA; install one that has"
    elif not torch.cuda.is_available():
        problem = "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    elif torch.cuda.get_device_capability() < LEAST_CAPABILITY:
        problem = f"{torch.cuda.get_device_name()} has no bfloat16; take a GPU from Ampere on"
    elif not find_spec("triton"):
        problem = "Triton is missing; install it"
    else:
        return Gpu()
    if device != "auto":
        raise ModelError(f"--device {device} cannot be used: {problem}, or use --device cpu")
    log.warning("the GPU is not used: %s", problem)
    return None
