"""Routing to experts by sigmoids, with a bias that balances the experts' load."""

import torch
from gguf import ExpertGatingFuncType

from prefixq_engine.backends.operations import Routing, SigmoidScores
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights


def read_sigmoid_routing(weights: Weights, layer: int, epsilon: float | None, scale: float = 1.0) -> Routing:
    """`epsilon` is that of `SigmoidScores`, and `scale` multiplies every share."""
    file = weights.file
    if file.get("expert_gating_func") not in (None, ExpertGatingFuncType.SIGMOID):
        raise ModelError(
            f"{file.paths[0]} sets {file.architecture}.expert_gating_func to another function than the sigmoid, "
            "which is not supported; use another model"
        )
    count = file.require("expert_count")
    rule = SigmoidScores(weights.tensor(f"blk.{layer}.exp_probs_b.bias", count), epsilon)
    return weights.backend.sigmoid_routing(file.require("expert_used_count"), torch.full((count,), float(scale)), rule)
