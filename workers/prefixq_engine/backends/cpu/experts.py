"""A layer's routing and experts, by the C kernels."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.cpu.library import Library, check_memory, dense_rows, ffi, pointer
from prefixq_engine.backends.cpu.packing import PANEL, PackedMatrix
from prefixq_engine.backends.operations import (
    CLAMP_LIMIT,
    CLAMPED_SLOPE,
    ExpertActivation,
    ExpertBiases,
    SharedExpert,
    SigmoidScores,
)
from prefixq_engine.weights.matrix import Matrix


class CpuRouting:
    """A `Routing`: by a softmax, or by sigmoids if it has a `rule`."""

    def __init__(
        self, library: Library, count: int, used: int, scales: Tensor | None, rule: SigmoidScores | None = None
    ) -> None:
        assert 0 < used <= count
        self._library = library
        self.count = count
        self.used = used
        self._scales = None if scales is None else scales.contiguous()
        self._biases = None if rule is None else rule.biases.contiguous()
        fields = {"count": count, "used": used, "scales": pointer(self._scales), "biases": pointer(self._biases)}
        if rule is not None and rule.epsilon is not None:
            fields |= {"normalises": True, "epsilon": rule.epsilon}
        self.struct = ffi.new("Routing *", fields)

    def __call__(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.contiguous()
        rows, count = scores.shape
        assert count == self.count
        experts, shares = self.empty_results(rows)
        status = self._library.kernels.route_rows(
            self.struct, pointer(scores), rows, pointer(experts), pointer(shares), self._library.threads
        )
        check_memory(status)
        return experts, shares

    def empty_results(self, rows: int) -> tuple[Tensor, Tensor]:
        """Room for the rows' experts and shares."""
        return torch.empty(rows, self.used, dtype=torch.int64), torch.empty(rows, self.used)


class CpuExperts:
    """A `Mixture`. Its results have the bits that `CpuLinear` would give for one expert after another."""

    def __init__(
        self,
        library: Library,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation | Literal["squared_relu"],
        biases: ExpertBiases | None = None,
    ) -> None:
        """All experts have the same shapes and types. With "squared_relu", `gates` is empty."""
        self._library = library
        self._count = len(ups)
        self._inputs = ups[0].inputs
        self._width = downs[0].outputs
        matrices = {"gates": gates, "ups": ups, "downs": downs}
        bias_of = biases._asdict() if biases else {}
        self._packed = {name: _stacked(each, bias_of.get(name)) for name, each in matrices.items() if each}
        fields = {
            **{name: packed.fields for name, packed in self._packed.items()},
            "count": self._count,
            "width": self._width,
            **_inner_fields(library, activation),
        }
        self._struct = ffi.new("Experts *", fields)

    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Raises IndexError for an expert that the layer lacks."""
        if len(experts) and not 0 <= int(experts.min()) <= int(experts.max()) < self._count:
            raise IndexError("a row has chosen an expert that does not exist")
        return self._run(None, None, x, experts.contiguous(), shares.contiguous(), shared, residual)

    def routed(
        self,
        routing: CpuRouting,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """With its `routing` given, this is a `RoutedMixture` that makes one kernel call."""
        assert scores.shape == (len(x), self._count)
        assert routing.count == self._count
        experts, shares = routing.empty_results(len(x))
        return self._run(routing, scores.contiguous(), x, experts, shares, shared, residual)

    def _run(
        self,
        routing: CpuRouting | None,
        scores: Tensor | None,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None,
        residual: Tensor | None,
    ) -> Tensor:
        x = dense_rows(x)
        rows, used = experts.shape
        out = torch.empty(rows, self._width)
        assert x.shape == (rows, self._inputs)
        fields = {"rows": rows, "used": used, "chosen": pointer(experts), "shares": pointer(shares)}
        if shared is not None:
            shared = SharedExpert(shared.result.contiguous(), shared.gate.contiguous())
            assert shared.result.shape == out.shape
            fields |= {"shared": pointer(shared.result), "shared_gates": pointer(shared.gate)}
        if residual is not None:
            residual = residual.contiguous()
            assert residual.shape == out.shape
            fields["residual"] = pointer(residual)
        status = self._library.kernels.run_experts(
            self._struct,
            *(routing.struct if routing else ffi.NULL, pointer(scores)),
            ffi.new("Mix *", fields),
            *(pointer(x), x.stride(0)),
            *(pointer(out), self._library.threads),
        )
        check_memory(status)
        return out


def _stacked(matrices: Sequence[Matrix], biases: Tensor | None) -> PackedMatrix:
    """One matrix with all experts' rows, which is large enough for huge pages. `biases` is [experts, outputs]."""
    outputs = matrices[0].outputs
    padding = -outputs % PANEL
    rows = np.arange(outputs + padding).clip(max=outputs - 1)  # An expert's last row fills its last panel.
    bias = None if biases is None else F.pad(biases, (0, padding)).flatten()
    return PackedMatrix(Matrix.joined([matrix[rows] for matrix in matrices]), bias)


def _inner_fields(library: Library, activation: str) -> dict[str, Any]:
    """Those of the struct `Experts` that say what lies between an expert's products."""
    kernels = library.kernels
    if activation == "squared_relu":
        return {"inner": kernels.SQUARED_RELU}
    if activation == "clamped_swiglu":
        return {"inner": kernels.CLAMPED_SWIGLU, "limit": CLAMP_LIMIT, "slope": CLAMPED_SLOPE}
    return {"inner": kernels.GATED, "function": library.function(activation)}
