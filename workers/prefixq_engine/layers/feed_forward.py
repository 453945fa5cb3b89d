"""A block's gated feed-forward network, as its file has it."""

from prefixq_engine.backends.operations import Activation, FeedForward
from prefixq_engine.layers.weights import Weights


def read_feed_forward(weights: Weights, layer: int, activation: Activation = "silu", suffix: str = "") -> FeedForward:
    """`suffix` ends the tensors' names, as `_shexp` does for a shared expert."""
    gate, up, down = (f"blk.{layer}.ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    width = weights.width
    inner = weights.matrix(f"{gate}.weight", -1, width).outputs
    shapes = {gate: (inner, width), up: (inner, width), down: (width, inner)}
    matrices = [weights.matrix(f"{name}.weight", *shape) for name, shape in shapes.items()]
    biases = [weights.optional(f"{name}.bias", outputs) for name, (outputs, _) in shapes.items()]
    return weights.backend.feed_forward(matrices, biases, activation)
