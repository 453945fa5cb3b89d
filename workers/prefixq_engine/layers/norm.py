"""Normalisation over the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.weights.loader import Weights


class RMSNorm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        # Written over the vector norm, this takes two passes over the data where F.rms_norm takes four.
        size = weight.shape[-1]
        self._weight = weight * size**0.5
        self._floor = torch.tensor((epsilon * size) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.div(x, torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)).mul_(self._weight)


def rms_epsilon(weights: Weights) -> float:
    return float(weights.file.require("attention.layer_norm_rms_epsilon"))


def read_rms_norm(weights: Weights, name: str, size: int | None = None) -> RMSNorm:
    """Of the model's width, unless a size is given."""
    return RMSNorm(weights.tensor(f"{name}.weight", size or weights.width), rms_epsilon(weights))


class LayerNorm:
    """Without a bias."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weight = weights.tensor(f"{name}.weight", weights.width)
        self._epsilon = weights.file.require("attention.layer_norm_epsilon")

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, None, self._epsilon)
