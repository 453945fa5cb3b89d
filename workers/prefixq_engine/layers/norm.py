"""Normalisation over the last dimension."""

import torch
from torch import Tensor


class RMSNorm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        # Written over the vector norm, this takes two passes over the data where F.rms_norm takes four.
        size = weight.shape[-1]
        self._weight = weight * size**0.5
        self._floor = torch.tensor((epsilon * size) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.div(x, torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)).mul_(self._weight)
