"""Small operations on each row, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.operations import Function

FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "tanh": torch.tanh,
    "exp": torch.exp,
}


class RMSNorm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        # Written over the vector norm, this takes two passes over the data where F.rms_norm takes four.
        size = weight.shape[-1]
        self._weight = weight * size**0.5
        self._floor = weight.new_tensor((epsilon * size) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)
        return torch.div(x, lengths).mul_(self._weight)


def rotate_(heads: Tensor, rotations: Tensor) -> None:
    """`Backend.rotate_`, as a product of complex numbers."""
    pairs = torch.unflatten(heads[..., : 2 * rotations.shape[1]], -1, (-1, 2))
    in_float32 = pairs.float()
    torch.view_as_complex(in_float32).mul_(torch.view_as_complex(rotations)[:, None])
    if in_float32 is not pairs:
        pairs.copy_(in_float32)
