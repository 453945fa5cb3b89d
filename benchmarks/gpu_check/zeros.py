"""Lets a CPU go through a GPU's work on a large model in seconds, where only the shapes matter."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 1 << 20
"""In elements. A step's tables of indices are smaller."""


class LargeResultsAreZero(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """In it, an operation on a large tensor gives zeros that take no memory, or leaves its tensor as it is.

    Views and comparisons are exact, and so is whatever has no shape without the numbers.
    """

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        is_large = any(tensor.numel() >= LARGE for tensor in _tensors(arguments))
        if not is_large or function.is_view or "out" in keywords:
            return function(*arguments, **keywords)
        if function._schema.is_mutable:
            return arguments[0]
        try:
            shapes = function(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments), **keywords)
        except RuntimeError:
            return function(*arguments, **keywords)
        if any(tensor.dtype == torch.bool for tensor in _tensors(shapes)):
            return function(*arguments, **keywords)
        return tree_map_only(Tensor, _zeros, shapes)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _zeros(like: Tensor) -> Tensor:
    """NumPy leaves the pages untouched, where torch would fill them."""
    memory = torch.from_numpy(np.zeros(max(1, like.numel()) * like.itemsize, np.uint8))
    return memory.view(like.dtype)[: like.numel()].view(like.shape)
