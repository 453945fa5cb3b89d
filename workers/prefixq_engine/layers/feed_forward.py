"""A block's gated feed-forward network, as its file has it."""

from prefixq_engine.backends.operations import Activation, FeedForward
from prefixq_engine.layers.weights import Weights


def read_feed_forward(weights: Weights, layer: int, activation: Activation = "silu", suffix: str = "") -> FeedForward:
    names, width = [f"blk.{layer}.ffn_{part}{suffix}" for part in ("gate", "up", "down")], weights.width
    inner = weights.matrix(f"{names[0]}.weight", -1, width).outputs
    shapes = dict(zip(names, [(inner, width), (inner, width), (width, inner)], strict=True))
    matrices = [weights.matrix(f"{name}.weight", *shape) for name, shape in shapes.items()]
    biases = [weights.optional(f"{name}.bias", shape[0]) for name, shape in shapes.items()]
    return weights.backend.feed_forward(matrices, biases, activation)
