"""Finds the variants of kernels that a model needs, and compiles one. Neither touches a GPU.

`find_variants` and `compile_variant` change their process for good, so `precompile` calls them in processes of its own.
"""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.gpu_check.zeros import LargeResultsAreZero
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.loading import load_cuda_backend
from prefixq_engine.backends.reference.checks import agree
from prefixq_engine.models.loading import load_model
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import GGUFFile

ResultT = TypeVar("ResultT")
ALIGNMENT = 16
"""Triton specialises on whether an address is a multiple of this."""


class Target(NamedTuple):
    """What decides which variants a GPU gets."""

    capability: tuple[int, int]
    processors: int

    @property
    def for_triton(self) -> Any:
        major, minor = self.capability
        return GPUTarget("cuda", 10 * major + minor, 32)


class Pointer:
    """All that Triton's compiler takes from a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        self._offset = tensor.data_ptr() % ALIGNMENT

    def data_ptr(self) -> int:
        return self._offset


class Launch(NamedTuple):
    module: str
    kernel: str
    arguments: tuple[object, ...]
    constants: dict[str, object]


class NotingGpu(Gpu):
    """Its tensors are on the host. It notes one launch of each variant, and runs none."""

    def __init__(self, target: Target) -> None:
        self.name = "a GPU that only notes launches"
        self.device = torch.device("cpu")
        self.capability = target.capability
        self.processors = target.processors
        self.total_bytes = 1 << 40
        self.launches: dict[str, Launch] = {}
        self._compiler = make_backend(target.for_triton)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        if not all(grid):
            return
        arguments, constants = tree_map_only(Tensor, Pointer, (arguments, constants))
        bind = create_function_from_signature(kernel.signature, kernel.params, self._compiler)
        _, specialisation, options = bind(*arguments, **constants)
        variant = f"{kernel.__module__}.{kernel.__name__} {specialisation} {options}"
        self.launches[variant] = Launch(kernel.__module__, kernel.__name__, arguments, constants)

    def free_bytes(self) -> int:
        return self.total_bytes

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def forget_graphs(self) -> None:
        """It has none."""

    def capture(self, run: Callable[[], ResultT]) -> Callable[[], ResultT]:
        return run


class OfflineDriver:
    """Answers what Triton asks of CUDA before it compiles a kernel."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self._target.for_triton


def find_variants(target: Target, file: GGUFFile, settings: EngineSettings, threads: int) -> dict[str, Launch]:
    """Loads the model, whose checks at start-up launch every variant. The settings must decide `expand_weights`."""
    torch.set_num_threads(threads)
    logging.disable(logging.WARNING)
    _let_every_result_agree()
    gpu = NotingGpu(target)
    with LargeResultsAreZero():  # type: ignore[no-untyped-call]
        load_model(file, load_cuda_backend([gpu], file, settings))
    return gpu.launches


def compile_variant(target: Target, launch: Launch) -> None:
    """It takes the way of a real launch, which therefore finds the result in Triton's cache."""
    triton.runtime.driver.set_active(OfflineDriver(target))
    kernel = getattr(import_module(launch.module), launch.kernel)
    kernel.warmup(*launch.arguments, grid=(1,), **launch.constants)


def settle_cache_keys() -> None:
    """Call before any kernel is launched. Processes that have done so agree on the keys of Triton's cache.

    A kernel's key depends on which of the functions that it calls were hashed before it, so all are hashed in order.
    """
    for names in _engine_modules():
        for value in names.values():
            if isinstance(value, triton.JITFunction):
                hash(value)


def _let_every_result_agree() -> None:
    """No kernel runs, so a check would otherwise end at its first launch."""
    for names in _engine_modules():
        if names.get("agree") is agree:
            names["agree"] = lambda *arguments, **options: None


def _engine_modules() -> list[dict[str, Any]]:
    """The global names of each."""
    return [vars(sys.modules[name]) for name in sorted(sys.modules) if name.startswith("prefixq_engine.")]
