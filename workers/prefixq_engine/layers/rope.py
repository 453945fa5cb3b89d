"""Rotary position embedding, as one complex multiplication."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.loader import Weights


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    """Radians per position, for each rotated pair."""
    halves: bool
    """The file pairs dimension i with i + size / 2, and not with its neighbour."""
    magnitude: float = 1.0

    def turns(self, positions: Tensor) -> Tensor:
        """Computed once a step: [rows, 1, pairs]."""
        angles = positions[:, None, None].float() * self.frequencies
        return torch.polar(torch.full_like(angles, self.magnitude), angles)

    def order(self, head_size: int) -> Tensor:
        """A head's dimensions with each pair side by side. Reordering queries and keys alike changes no score."""
        order = torch.arange(head_size)
        if self.halves:
            size = 2 * len(self.frequencies)
            order[:size] = torch.arange(size).view(2, -1).T.flatten()
        return order


def rotate_(heads: Tensor, turns: Tensor) -> None:
    """Rotate [rows, heads, size], laid out by `Rope.order`, in place."""
    torch.view_as_complex(torch.unflatten(heads[..., : 2 * turns.shape[-1]], -1, (-1, 2))).mul_(turns)


def read_rope(weights: Weights, head_size: int, *, halves: bool) -> Rope:
    file = weights.file
    size = file.get("rope.dimension_count", head_size)
    frequencies = 1 / file.get("rope.freq_base", 10000.0) ** (torch.arange(0, size, 2).float() / size)
    if (divisors := weights.optional("rope_freqs.weight", size // 2)) is not None:
        frequencies /= divisors
    scaling = file.get("rope.scaling.type", "linear")
    if scaling == "linear":
        frequencies /= file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1.0
    elif scaling != "none":
        raise ModelError(f"{file.architecture}.rope.scaling.type is {scaling!r}, which is not supported")
    return Rope(frequencies, halves, file.get("rope.scaling.attn_factor", 1.0))
