"""Whether a model fits a GPU, and in which form."""

from functools import partial

import torch

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.linear import QuantisedLinear
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.weights.gguf_file import GGUFFile, StoredTensor
from prefixq_engine.weights.matrix import Matrix, kept_type

LEAST_ROOM = 2 << 30
"""Beside the weights, for a step and some cache."""
AMPLE_ROOM, SMALL_STEPS = 16 << 30, StepLimits(prefill_tokens=1024, sequences=64)
"""With less, steps are small, which leaves more to the cache."""
USUAL_ROWS = 64


def backend_on(gpu: Gpu, file: GGUFFile, settings: EngineSettings) -> CudaBackend:
    """Weights are expanded if that leaves the cache as much as they take, or what it was given, and is faster."""
    exact, free = settings.dtype == "float32", gpu.free_bytes()
    kept, wide = (sum(_bytes(each, expands, exact) for each in file.tensors.values()) for expands in (False, True))
    if (needed := (wide if settings.expand_weights else kept) + LEAST_ROOM) > free:
        raise ModelError(
            f"{file.paths[0]} needs {format_bytes(needed)}{' in float32' if exact else ''}, and {gpu.name} has "
            f"{format_bytes(free)} free. A worker uses one GPU: use a smaller model or quantisation, or --device cpu"
        )
    has_room = wide + (settings.cache_memory or wide) + 2 * LEAST_ROOM <= free
    if (expands := exact or settings.expand_weights) is None:
        expands = has_room and _expanding_is_faster(gpu, file)
    backend = CudaBackend(gpu, torch.float32 if exact else torch.bfloat16, expands=expands)
    backend.weight_bytes = wide if expands else kept
    if free - backend.weight_bytes < AMPLE_ROOM:
        backend.limits = SMALL_STEPS
    return backend


def _bytes(tensor: StoredTensor, expands: bool, exact: bool) -> int:
    bits = 32 if exact else 16 if expands else planes.bits_a_weight(kept_type(tensor))
    return int(tensor.elements * bits / 8)


def _expanding_is_faster(gpu: Gpu, file: GGUFFile) -> bool:
    """Timed on a matrix of the commonest type, repeated until it is larger than the GPU's own cache."""
    matrices = [tensor for name, tensor in file.tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1]
    kind = max({each.type for each in matrices}, key=lambda kind: sum(t.elements for t in matrices if t.type == kind))
    matrix = Matrix.of(max((each for each in matrices if each.type == kind), key=lambda each: each.elements))
    sample = matrix[: (1 << 24) // matrix.inputs]
    sample = Matrix.joined([sample] * min(16, (1 << 28) // (sample.outputs * sample.inputs)))
    x = torch.zeros(USUAL_ROWS, sample.inputs, dtype=torch.bfloat16, device=gpu.device)
    try:
        linear = QuantisedLinear(gpu, (), [planes.quantised(sample, gpu.device)], None)
        return gpu.seconds(partial(linear.twin(), x)) < gpu.seconds(partial(linear, x))
    except Exception:  # Then the kernel is better not used at all.
        return True
