"""The supported architectures. Imports no torch, so that a file is refused before anything heavy is loaded."""

from importlib import import_module
from typing import TYPE_CHECKING

from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes, memory_bytes
from prefixq_engine.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from prefixq_engine.models.model import Model

ARCHITECTURES = {
    "llama": "llama.Llama",
    "qwen2": "llama.Llama",
    "qwen3": "llama.Llama",
}

UNSUPPORTED_METADATA = ("expert_count", "attention.max_alibi_bias", "attention.clamp_kqv", "pooling_type")
"""Each of these changes the arithmetic unless it is zero."""


def weight_bytes(file: GGUFFile) -> int:
    """Weights are expanded to float32, and an embedding that is also the output layer is held in two layouts."""
    tied = "output.weight" not in file.tensors
    return 4 * sum(t.elements * (2 if tied and t.name == "token_embd.weight" else 1) for t in file.tensors.values())


def check_supported(file: GGUFFile) -> None:
    path = file.paths[0]
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{path} has the architecture {file.architecture!r}, which is not supported; "
            f"use a model of one of: {', '.join(ARCHITECTURES)}"
        )
    if "token_embd.weight" not in file.tensors:
        raise ModelError(f"{path} holds no model weights (token_embd.weight is missing); give a whole model")
    for key in UNSUPPORTED_METADATA:
        if file.get(key):
            raise ModelError(f"{path} sets {file.architecture}.{key}, which is not supported; use another model")
    if weight_bytes(file) > memory_bytes():
        raise ModelError(
            f"{path} needs {format_bytes(weight_bytes(file))} once expanded to float32, and there are "
            f"{format_bytes(memory_bytes())} of memory; use a model with fewer parameters"
        )


def load_model(file: GGUFFile) -> "Model":
    from prefixq_engine.weights.loader import Weights

    check_supported(file)
    module, name = ARCHITECTURES[file.architecture].split(".")
    weights = Weights(file)
    model: Model = getattr(import_module(f"{__package__}.{module}"), name)(weights)
    weights.refuse_unused()
    return model
