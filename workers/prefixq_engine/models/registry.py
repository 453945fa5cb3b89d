"""The supported architectures. Imports no torch, so that a file is refused before anything heavy is loaded."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from prefixq_engine.errors import ModelError
from prefixq_engine.machine import format_bytes
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import kept_type

if TYPE_CHECKING:
    from prefixq_engine.backends.reference.backend import Backend
    from prefixq_engine.models.decoder import Decoder

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "llama",
    "qwen3": "llama",
    "qwen3moe": "llama",
    "cohere2": "cohere",
    "gemma3": "gemma",
    "gemma4": "gemma",
    "qwen3next": "qwen_hybrid",
    "qwen35": "qwen_hybrid",
    "qwen35moe": "qwen_hybrid",
}
"""The module whose `build` composes each."""
WINDOWED = ("cohere", "gemma")

UNSUPPORTED_METADATA: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (1,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (1,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
}
"""Each of these changes the arithmetic, unless it has one of the values given."""


def weight_bytes(file: GGUFFile) -> int:
    """In float32, where an embedding that is also the output layer is held in two layouts."""
    tied = "output.weight" not in file.tensors
    return 4 * sum(t.elements * (2 if tied and t.name == "token_embd.weight" else 1) for t in file.tensors.values())


def kept_bytes(file: GGUFFile) -> int:
    """With the weights quantised. The kernels' layouts take up to a thirtieth more than the file's."""
    return sum(replace(tensor, type=kept_type(tensor)).size for tensor in file.tensors.values()) * 31 // 30


def check_supported(file: GGUFFile) -> None:
    path = file.paths[0]
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{path} has the architecture {file.architecture!r}, which is not supported; "
            f"use a model of one of: {', '.join(ARCHITECTURES)}"
        )
    if "token_embd.weight" not in file.tensors:
        raise ModelError(f"{path} holds no model weights (token_embd.weight is missing); give a whole model")
    for key, neutral in UNSUPPORTED_METADATA.items():
        if file.get(key) not in (None, *neutral):
            raise ModelError(f"{path} sets {file.architecture}.{key}, which is not supported; use another model")
    window, windowless = file.get("attention.sliding_window"), ARCHITECTURES[file.architecture] not in WINDOWED
    if window and windowless and window < file.require("context_length"):
        raise ModelError(f"{path} sets {file.architecture}.attention.sliding_window, which is not supported there")


def check_fits(file: GGUFFile, needed: int, memory: int, how: str = "") -> None:
    if needed > memory:
        raise ModelError(
            f"{file.paths[0]} needs {format_bytes(needed)}{how}, and there are {format_bytes(memory)} of memory; "
            "use a smaller model or quantisation"
        )


def load_model(file: GGUFFile, backend: "Backend | None" = None) -> "Decoder":
    """Without a backend, it runs on the CPU in float32."""
    import torch

    from prefixq_engine.layers.weights import Weights

    check_supported(file)
    with torch.device("cpu"):  # Weights are put together on the host, and the backend places them.
        weights = Weights(file, backend)
        model: Decoder = import_module(f"{__package__}.{ARCHITECTURES[file.architecture]}").build(weights)
        weights.refuse_unused()
        weights.backend.verify(model)
    return model
