"""Whether a model fits its GPUs, and in which form."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.cuda.backend import LARGE_STEPS, CudaBackend
from prefixq_engine.backends.cuda.cuts import WeightBytes, cut
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.linear import QuantisedLinear
from prefixq_engine.backends.cuda.split import SplitBackend
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix

LEAST_ROOM = 2 << 30
"""On each GPU beside the weights, for a step and some cache."""
AMPLE_ROOM = 16 << 30
SMALL_STEPS = StepLimits(prefill_tokens=1024, sequences=64, admissions=32)
"""With less than AMPLE_ROOM on any GPU, steps are small, which leaves more to the cache."""
USUAL_ROWS = 64


def load_cuda_backend(gpus: Sequence[Gpu], file: GGUFFile, settings: EngineSettings) -> CudaBackend:
    """Raises ModelError if the model cannot fit.

    Weights are expanded if that is faster, and leaves the cache as much as they take, or what it was given.
    """
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    expands = True if dtype == torch.float32 else settings.expand_weights
    free = [gpu.free_bytes() for gpu in gpus]
    expanded = WeightBytes.of(file, lambda tensor: tensor.elements * dtype.itemsize)
    quantised = WeightBytes.of(file, planes.quantised_bytes)
    model = f"{file.paths[0]} in float32" if dtype == torch.float32 else str(file.paths[0])
    place = partial(_place, model, gpus, free)

    runs = place(expanded if expands else quantised, None)
    if expands is None:
        sizes = [expanded.held(run) for run in runs]
        left = [own_free - size - 2 * LEAST_ROOM for own_free, size in zip(free, sizes, strict=True)]
        has_room = min(left) >= 0 and sum(left) >= (settings.cache_memory or sum(sizes))
        expands = has_room and _expanding_is_faster(gpus[0], file)
    weights = expanded if expands else quantised
    weight_bytes = sum(map(weights.held, runs))
    room = min(own_free - weights.held(run) for own_free, run in zip(free, runs, strict=True))
    limits = LARGE_STEPS if room >= AMPLE_ROOM else SMALL_STEPS
    if len(gpus) == 1:
        return CudaBackend(gpus[0], dtype, expands=expands, weight_bytes=weight_bytes, limits=limits)
    return SplitBackend(gpus, partial(place, weights), dtype, expands=expands, weight_bytes=weight_bytes, limits=limits)


def _place(
    model: str, gpus: Sequence[Gpu], free: list[int], weights: WeightBytes, together_from: int | None
) -> list[range]:
    """A `Placement`, once it has all but its last argument. `model` is for messages."""
    if together_from is None:
        together_from = len(weights.layers) - 1
    if len(gpus) > together_from + 1:
        raise ModelError(f"{model} can be split over at most {together_from + 1} GPUs; name fewer in --device")
    runs = cut(weights, [size - LEAST_ROOM for size in free], together_from)
    needed = [weights.held(run) + LEAST_ROOM for run in runs]
    for gpu, own_need, own_free in zip(gpus, needed, free, strict=True):
        if own_need > own_free:
            where = f" there, and {format_bytes(sum(needed))} on all {len(gpus)} GPUs" if len(gpus) > 1 else ""
            raise ModelError(
                f"{gpu.name} has {format_bytes(own_free)} free, and {model} needs {format_bytes(own_need)}{where}. "
                "Name more GPUs, as in --device cuda:0,1,2, or use a smaller model or quantisation, or --device cpu"
            )
    return runs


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
