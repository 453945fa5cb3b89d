"""The supported architectures. Imports no torch, so that a file is refused before anything heavy is loaded."""

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import GGUFFile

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


def check_supported(file: GGUFFile) -> None:
    """Raises ModelError, by name, for an architecture or an option that would be computed wrongly."""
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
    window = file.get("attention.sliding_window")
    if window and ARCHITECTURES[file.architecture] not in WINDOWED and window < file.require("context_length"):
        raise ModelError(f"{path} sets {file.architecture}.attention.sliding_window, which is not supported there")
