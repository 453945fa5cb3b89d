"""`Linear` in float32: by its definition, and by oneDNN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.operations import Activation, Linear
from prefixq_engine.backends.reference.rows import FUNCTIONS


class PlainLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return FUNCTIONS[activation](self(x))

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self(x) * other

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self(x) + other


class PackedLinear:
    """oneDNN, with the weight laid out for it once. `F.linear` repacks on every call, which halves decoding speed."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        self._bias = bias
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = self._unary(x, self._weight, self._bias, "none", [], "")
        return result

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        name, algorithm = ("swish", "") if activation == "silu" else ("gelu", "tanh")
        result: Tensor = self._unary(x, self._weight, self._bias, name, [], algorithm)
        return result

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        result: Tensor = self._binary(x, other, self._weight, self._bias, "mul")
        return result

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        result: Tensor = self._binary(x, other, self._weight, self._bias, "add")
        return result


def fastest_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    packs = on_x86 and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return PackedLinear(weight, bias) if packs else PlainLinear(weight, bias)
