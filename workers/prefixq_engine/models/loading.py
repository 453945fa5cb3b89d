"""Builds a file's model on a backend."""

from importlib import import_module

import torch

from prefixq_engine.backends.interface import Backend
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.models.registry import ARCHITECTURES, check_supported
from prefixq_engine.weights.gguf_file import GGUFFile


def load_model(file: GGUFFile, backend: Backend) -> Decoder:
    """Raises ModelError if the file lacks anything, or has anything that the model would not use."""
    check_supported(file)
    return build_model(Weights(file, backend))


def build_model(weights: Weights) -> Decoder:
    """As `load_model`, for a file that has passed `check_supported`."""
    architecture = import_module(f"{__package__}.{ARCHITECTURES[weights.file.architecture]}")
    with torch.device("cpu"):  # Weights are put together on the host, and the backend places them.
        model: Decoder = architecture.build(weights)
        weights.refuse_unused()
        weights.backend.verify(model)
    return model
