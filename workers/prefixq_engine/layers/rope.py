"""Rotary position embedding."""

import math

import torch
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.gguf_file import GGUFFile


class Rope:
    def __init__(self, frequencies: Tensor, halves: bool, magnitude: float = 1.0, *, backend: Backend) -> None:
        """`frequencies` are radians per position, for each rotated pair. With `halves`, the file pairs dimension i
        with i + size / 2, and not with its neighbour."""
        self._backend = backend
        self._frequencies = frequencies.to(self._backend.device)
        self.pairs, self._halves = len(frequencies), halves
        self._magnitude = magnitude
        # The layers of a step all ask for the same positions.
        self._positions = self._turns = torch.empty(0)

    def order(self, head_size: int) -> Tensor:
        """A head's dimensions with each pair side by side. Reordering queries and keys alike changes no score."""
        order = torch.arange(head_size)
        if self._halves:
            size = 2 * self.pairs
            order[:size] = torch.arange(size).view(2, -1).T.flatten()
        return order

    def rotate_(self, heads: Tensor, positions: Tensor) -> None:
        """Rotate [rows, heads, size], laid out by `order`, in place."""
        if positions is not self._positions:
            angles = positions[:, None].float() * self._frequencies
            self._positions = positions
            self._turns = self._backend.cos_sin(angles).mul_(self._magnitude)
        self._backend.rotate_(heads, self._turns)


def read_rope(weights: Weights, head_size: int, *, halves: bool) -> Rope:
    file = weights.file
    size, base = file.get("rope.dimension_count", head_size), file.get("rope.freq_base", 10000.0)
    frequencies, magnitude = _frequencies(size, base), 1.0
    if (divisors := weights.optional("rope_freqs.weight", size // 2)) is not None:
        frequencies /= divisors
    scaling = file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1.0
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        ramp = _yarn_ramp(file, size, base)
        frequencies = frequencies * (1 - ramp) + frequencies / factor * ramp
        magnitude = file.get("rope.scaling.yarn_attn_factor") or 1 + 0.1 * math.log(max(factor, 1))
    elif scaling != "none":
        raise ModelError(f"{file.architecture}.rope.scaling.type is {scaling!r}; only linear and yarn are supported")
    return Rope(frequencies, halves, magnitude * file.get("rope.scaling.attn_factor", 1.0), backend=weights.backend)


def read_local_rope(file: GGUFFile, head_size: int, backend: Backend) -> Rope:
    """Gemma's window layers have their own base, and are never scaled."""
    size, base = file.get("rope.dimension_count_swa", head_size), file.get("rope.freq_base_swa", 10000.0)
    return Rope(_frequencies(size, base), halves=True, backend=backend)


def _frequencies(size: int, base: float) -> Tensor:
    """In float32, as in training. The powers are taken in doubles, as torch's own differ between processors."""
    exponents = torch.arange(0, size, 2).float() / size
    return 1 / torch.tensor([base**exponent for exponent in exponents.tolist()])


def _yarn_ramp(file: GGUFFile, size: int, base: float) -> Tensor:
    """0 for the pairs that turn many times within the trained context, and 1 for those that don't turn once."""
    context = file.get("rope.scaling.original_context_length") or file.require("context_length")

    def pair_that_turns(times: float) -> float:
        return size * math.log(context / (times * 2 * math.pi)) / (2 * math.log(base))

    low = max(0, math.floor(pair_that_turns(file.get("rope.scaling.yarn_beta_fast", 32.0))))
    high = min(size - 1, math.ceil(pair_that_turns(file.get("rope.scaling.yarn_beta_slow", 1.0))))
    return ((torch.arange(size // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
