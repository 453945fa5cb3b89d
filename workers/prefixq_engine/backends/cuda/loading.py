"""Whether a model fits a GPU, and in which form."""

from collections import Counter
from functools import partial

import torch

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.cuda.backend import LARGE_STEPS, CudaBackend
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.linear import QuantisedLinear
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix, kept_type

LEAST_ROOM = 2 << 30
"""Beside the weights, for a step and some cache."""
AMPLE_ROOM = 16 << 30
SMALL_STEPS = StepLimits(prefill_tokens=1024, sequences=64)
"""With less than AMPLE_ROOM, steps are small, which leaves more to the cache."""
USUAL_ROWS = 64


def load_cuda_backend(gpu: Gpu, file: GGUFFile, settings: EngineSettings) -> CudaBackend:
    """Raises ModelError if the model cannot fit.

    Weights are expanded if that is faster, and leaves the cache as much as they take, or what it was given.
    """
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    expands = True if dtype == torch.float32 else settings.expand_weights
    free = gpu.free_bytes()
    tensors = file.tensors.values()
    expanded_size = sum(tensor.elements for tensor in tensors) * dtype.itemsize
    quantised_size = sum(int(tensor.elements * planes.bits_a_weight(kept_type(tensor)) / 8) for tensor in tensors)

    needed = (expanded_size if expands else quantised_size) + LEAST_ROOM
    if needed > free:
        precision = " in float32" if dtype == torch.float32 else ""
        raise ModelError(
            f"{file.paths[0]} needs {format_bytes(needed)}{precision}, and {gpu.name} has {format_bytes(free)} free. "
            "A worker uses one GPU: use a smaller model or quantisation, or --device cpu"
        )
    if expands is None:
        has_room = expanded_size + (settings.cache_memory or expanded_size) + 2 * LEAST_ROOM <= free
        expands = has_room and _expanding_is_faster(gpu, file)
    weight_bytes = expanded_size if expands else quantised_size
    limits = LARGE_STEPS if free - weight_bytes >= AMPLE_ROOM else SMALL_STEPS
    return CudaBackend(gpu, dtype, expands=expands, weight_bytes=weight_bytes, limits=limits)


def _expanding_is_faster(gpu: Gpu, file: GGUFFile) -> bool:
    """Timed on a matrix of the commonest type, repeated until it is larger than the GPU's own cache."""
    matrices = [tensor for name, tensor in file.tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1]
    weights_by_type: Counter[object] = Counter()
    for tensor in matrices:
        weights_by_type[tensor.type] += tensor.elements
    [(kind, _)] = weights_by_type.most_common(1)
    matrix = Matrix.of(max((each for each in matrices if each.type == kind), key=lambda each: each.elements))
    sample = matrix[: (1 << 24) // matrix.inputs]
    sample = Matrix.joined([sample] * min(16, (1 << 28) // (sample.outputs * sample.inputs)))
    x = torch.zeros(USUAL_ROWS, sample.inputs, dtype=torch.bfloat16, device=gpu.device)
    try:
        linear = QuantisedLinear(gpu, (), [planes.quantised(sample, gpu.device)], None)
        return gpu.seconds(partial(linear.twin(), x)) < gpu.seconds(partial(linear, x))
    except Exception:  # Then the kernel is better not used at all.
        return True
