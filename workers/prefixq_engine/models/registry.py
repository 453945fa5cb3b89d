"""The supported architectures. Imports no torch, so that a file is refused before anything heavy is loaded."""

from gguf import PoolingType

from prefixq_engine.errors import USE_A_DECODER, ModelError
from prefixq_engine.request import Pooling
from prefixq_engine.weights.gguf_file import NO_OUTPUT_LAYER, GGUFFile

ARCHITECTURES = {
    "llama": "llama",
    "mistral3": "llama",
    "qwen2": "llama",
    "qwen3": "llama",
    "qwen3moe": "llama",
    "qwen3vl": "llama",
    "qwen3vlmoe": "llama",
    "granite": "granite",
    "granitemoe": "granite",
    "granitehybrid": "granite",
    "nemotron_h": "nemotron",
    "nemotron_h_moe": "nemotron",
    "lfm2": "lfm",
    "lfm2moe": "lfm",
    "cohere2": "cohere",
    "gemma3": "gemma",
    "gemma4": "gemma",
    "gpt-oss": "gpt_oss",
    "qwen3next": "qwen_hybrid",
    "qwen35": "qwen_hybrid",
    "qwen35moe": "qwen_hybrid",
}
"""The module whose `build` composes each."""
WINDOWED = ("cohere", "gemma", "gpt_oss")
ENCODERS = (
    "bert",
    "eurobert",
    "gemma-embedding",
    "jina-bert-v2",
    "jina-bert-v3",
    "llama-embed",
    "modern-bert",
    "neo-bert",
    "nomic-bert",
    "nomic-bert-moe",
    "t5encoder",
)
POOLINGS = {PoolingType.NONE: None, PoolingType.MEAN: Pooling.MEAN, PoolingType.LAST: Pooling.LAST}
HEADS = ("cls.", "dense_2.", "dense_3.")
"""The tensors of layers that follow the pooling."""

UNSUPPORTED_METADATA: dict[str, tuple[object, ...]] = {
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
    "norm_top_k_prob": (True,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
}
"""Each of these changes the arithmetic, unless it has one of the values given."""
IMPLEMENTED_METADATA = {
    "mistral3": ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), ("embedding_scale", "residual_scale")),
    "lfm2moe": ("expert_gating_func",),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"), ("expert_gating_func", "expert_weights_norm", "expert_weights_scale")
    ),
}
"""The keys of `UNSUPPORTED_METADATA` that an architecture does follow."""
KNOWN_ROPE_KEYS = (
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    # These change nothing for text.
    "rope.dimension_sections",
    "rope.mrope_interleaved",
    "rope.mrope_section",
    "rope.scaling.finetuned",
)
"""Any other is refused. Most have a default, so a value under an unknown name would silently be replaced by that."""


def check_supported(file: GGUFFile) -> None:
    """Raises ModelError, by name, for an architecture or an option that would be computed wrongly."""
    path = file.paths[0]
    if file.architecture in ENCODERS:
        raise ModelError(f"{path} is a {file.architecture} encoder, and encoders are not supported; {USE_A_DECODER}")
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{path} has the architecture {file.architecture!r}, which is not supported; "
            f"use a model of one of: {', '.join(ARCHITECTURES)}"
        )
    if "token_embd.weight" not in file.tensors:
        raise ModelError(f"{path} holds no model weights (token_embd.weight is missing); give a whole model")
    _check_embedding_parts(file)
    _check_types(file)
    _check_rope_keys(file)
    implemented = IMPLEMENTED_METADATA.get(file.architecture, ())
    for key, neutral in UNSUPPORTED_METADATA.items():
        if key not in implemented and file.get(key) not in (None, *neutral):
            raise ModelError(f"{path} sets {file.architecture}.{key}, which is not supported; use another model")
    window = file.get("attention.sliding_window")
    if window and ARCHITECTURES[file.architecture] not in WINDOWED and window < file.require("context_length"):
        raise ModelError(f"{path} sets {file.architecture}.attention.sliding_window, which is not supported there")


def declared_pooling(file: GGUFFile) -> Pooling | None:
    """The pooling that the file names, if it is a supported one."""
    return POOLINGS.get(file.get("pooling_type"))


def has_output_layer(file: GGUFFile) -> bool:
    """Whether the model can write text. An embedding model's file may lack the layer without having tied it."""
    return "output.weight" in file.tensors or not (declared_pooling(file) or file.metadata.get(NO_OUTPUT_LAYER))


def _check_types(file: GGUFFile) -> None:
    one_of_each = {tensor.type: tensor for tensor in file.tensors.values()}
    for tensor in one_of_each.values():
        tensor.check_type()
    for name, tensor in file.tensors.items():
        scale = name.removesuffix(".weight") + ".scale"
        if tensor.type.name == "NVFP4" and scale in file.tensors:
            raise ModelError(
                f"{file.paths[0]} has NVFP4 weights with separate scales ({scale}), which are not supported; "
                "use another quantisation, such as Q8_0 or Q4_K_M"
            )


def _check_rope_keys(file: GGUFFile) -> None:
    for name in file.metadata:
        key = name.removeprefix(f"{file.architecture}.")
        if key.startswith("rope.") and key not in KNOWN_ROPE_KEYS and key not in UNSUPPORTED_METADATA:
            raise ModelError(
                f"{file.paths[0]} sets {name}, which is not supported; use a file from llama.cpp's converter"
            )


def _check_embedding_parts(file: GGUFFile) -> None:
    """Refuses what encoders and rerankers add to a decoder's architecture."""
    pooling = file.get("pooling_type", PoolingType.NONE)
    heads = [name for name in file.tensors if name.startswith(HEADS)]
    if not file.get("attention.causal", True):
        problem = f"is an encoder ({file.architecture}.attention.causal is false)"
    elif pooling not in list(POOLINGS):
        name = next((each.name for each in PoolingType if each == pooling), pooling)
        problem = f"has {name} pooling ({file.architecture}.pooling_type)"
    elif heads:
        problem = f"has a layer behind its pooling ({heads[0]})"
    else:
        return
    raise ModelError(f"{file.paths[0]} {problem}, which is not supported; {USE_A_DECODER}")
