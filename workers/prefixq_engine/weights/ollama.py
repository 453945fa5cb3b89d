"""Translate the headers that Ollama's converter writes into those of llama.cpp's, which the models are built from.

Every value that is supplied here is the one that Ollama itself runs such a file with.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

Tensor = TypeVar("Tensor")

ARCHITECTURES = ("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen3next")
OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
"""The tensors of vision, audio and multi-token prediction. No answer to a text depends on them."""
RENAMED_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
"""llama.cpp's converter writes none of these."""
LAYERS_OF_GEMMA3_1B = 26
LAYERS_OF_LARGER_GEMMA3 = (34, 48, 62)
CONTEXT_OF_LARGER_GEMMA3 = 131072
VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def usual_tensors(architecture: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of the text model, under their usual names."""
    if architecture not in ARCHITECTURES:
        return dict(tensors)
    usual = {}
    for name, tensor in tensors.items():
        renamed = name.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
        if not name.startswith(OTHER_PARTS):
            usual[name if renamed in tensors else renamed] = tensor
    return usual


def usual_metadata(stored: Mapping[str, Any], tensor_names: Collection[str], embedded_tokens: int) -> dict[str, Any]:
    """The metadata under its usual keys, with what Ollama leaves out. That of any other file comes back as it is.

    `tensor_names` are all that the file holds, and `embedded_tokens` is the number of rows of its token embedding.
    """
    metadata = dict(stored)
    architecture = metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        return metadata
    for theirs, usual in RENAMED_KEYS.items():
        if f"{architecture}.{theirs}" in metadata:
            metadata.setdefault(f"{architecture}.{usual}", metadata.pop(f"{architecture}.{theirs}"))

    has_other_parts = any(name.startswith(OTHER_PARTS) for name in tensor_names)
    if architecture == "gemma3" and (has_other_parts or any(key in stored for key in GEMMA3_MARKS)):
        _complete_gemma3(metadata, has_early_keys="gemma3.rope.global.freq_base" in stored)
        _drop_image_tokens(metadata, embedded_tokens)

    kv_heads = metadata.get(f"{architecture}.attention.head_count_kv")
    if architecture.startswith("qwen") and isinstance(kv_heads, list) and 0 in kv_heads:
        metadata.setdefault(f"{architecture}.attention.recurrent_layers", [heads == 0 for heads in kv_heads])
    return metadata


def _complete_gemma3(metadata: dict[str, Any], *, has_early_keys: bool) -> None:
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    layers = metadata.get("gemma3.block_count")

    # Gemma 3 caps no logits, but the early converter wrote Gemma 2's cap where a model named none.
    if metadata.get("gemma3.final_logit_softcapping") == 30 and (has_early_keys or layers == LAYERS_OF_GEMMA3_1B):
        del metadata["gemma3.final_logit_softcapping"]

    # The converter drops linear RoPE scaling, which every size from 4B on has.
    has_long_context = metadata.get("gemma3.context_length", 0) >= CONTEXT_OF_LARGER_GEMMA3
    if has_long_context or layers in LAYERS_OF_LARGER_GEMMA3:
        metadata.setdefault("gemma3.rope.scaling.type", "linear")
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)


def _drop_image_tokens(metadata: dict[str, Any], embedded_tokens: int) -> None:
    """The vocabulary of a text-only size ends with tokens for images, which have no embedding."""
    for key in VOCABULARY_KEYS:
        if key in metadata:
            metadata[key] = metadata[key][:embedded_tokens]
