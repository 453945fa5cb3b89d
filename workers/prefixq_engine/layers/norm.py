"""Normalisation over the last dimension."""

from prefixq_engine.backends.operations import Norm
from prefixq_engine.layers.weights import Weights


def rms_epsilon(weights: Weights) -> float:
    return float(weights.file.require("attention.layer_norm_rms_epsilon"))


def read_rms_norm(weights: Weights, name: str, size: int | None = None) -> Norm:
    """An RMS norm over `size` numbers, which is the model's width by default."""
    gains = weights.tensor(f"{name}.weight", size or weights.width)
    return weights.backend.rms_norm(gains, rms_epsilon(weights))


def read_layer_norm(weights: Weights, name: str) -> Norm:
    """A layer norm over the model's width, without a bias."""
    epsilon = weights.file.require("attention.layer_norm_epsilon")
    return weights.backend.layer_norm(weights.tensor(f"{name}.weight", weights.width), epsilon)
