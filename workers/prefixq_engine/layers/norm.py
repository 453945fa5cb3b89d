"""Normalisation over the last dimension."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.kernels.rows import RMSNorm as RMSNorm
from prefixq_engine.weights.loader import Weights

Norm = Callable[[Tensor], Tensor]


def rms_epsilon(weights: Weights) -> float:
    return float(weights.file.require("attention.layer_norm_rms_epsilon"))


def read_rms_norm(weights: Weights, name: str, size: int | None = None) -> Norm:
    """Of the model's width, unless a size is given."""
    return weights.backend.rms_norm(weights.tensor(f"{name}.weight", size or weights.width), rms_epsilon(weights))


class LayerNorm:
    """Without a bias."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weight = weights.backend.place(weights.tensor(f"{name}.weight", weights.width))
        self._epsilon = weights.file.require("attention.layer_norm_epsilon")

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, None, self._epsilon)
