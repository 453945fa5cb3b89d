"""Small operations on each row, in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Literal["silu", "gelu", "sigmoid", "softplus", "tanh", "exp"]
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
        return torch.div(x, torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)).mul_(self._weight)


def rotate_(heads: Tensor, turns: Tensor) -> None:
    """Turn the first neighbouring pairs of [rows, heads, size], in place, by [rows, pairs, cosine and sine]."""
    pairs = torch.unflatten(heads[..., : 2 * turns.shape[1]], -1, (-1, 2))
    exact = pairs.float()
    torch.view_as_complex(exact).mul_(torch.view_as_complex(turns)[:, None])
    if exact is not pairs:
        pairs.copy_(exact)
