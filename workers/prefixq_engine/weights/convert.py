"""Write a Hugging Face safetensors model of the Llama or Qwen3 architecture as GGUF, without changing a weight."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from prefixq_engine.errors import USE_A_DECODER, ModelError
from prefixq_engine.weights.convert_pooling import read_pooling
from prefixq_engine.weights.convert_vocabulary import write_vocabulary
from prefixq_engine.weights.gguf_file import NO_OUTPUT_LAYER

log = logging.getLogger(__name__)

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}
"""By `model_type`, which is also their name in GGUF."""
SUFFIXES = (".weight", ".bias")
ENCODER_TYPES = re.compile(r"bert|bidirec|encoder|mpnet|^m?t5$")
MATRIX_TYPES = {
    torch.float32: gguf.GGMLQuantizationType.F32,
    torch.float16: gguf.GGMLQuantizationType.F16,
    torch.bfloat16: gguf.GGMLQuantizationType.BF16,
}


def convert(folder: Path, target: Path) -> None:
    """Writes `target` whole or not at all. Raises ModelError for a model that cannot be converted."""
    partial = target.with_suffix(f".{os.getpid()}.partial")
    config = check_convertible(folder)
    log.info("converting %s to GGUF, once", folder)
    try:
        with _explaining(folder):
            target.parent.mkdir(parents=True, exist_ok=True)
            _write_file(partial, folder, config)
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_convertible(folder: Path) -> dict[str, Any]:
    """Returns the folder's config.json. Raises ModelError if that already rules the model out. Needs no other file."""
    with _explaining(folder):
        config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        _check_architecture(folder, config)
        unwritten = gguf.GGUFWriter(None, config["model_type"])
        _write_shape(unwritten, config)
        _write_rope(unwritten, config)
    return config


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"cannot convert {folder}: its JSON files lack {error}") from None
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(f"cannot convert {folder}: {error}") from None


def _check_architecture(folder: Path, config: dict[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    if ENCODER_TYPES.search(model_type) or not is_causal:
        raise ModelError(f"{folder} is a {model_type} encoder, and encoders are not supported; {USE_A_DECODER}")
    if model_type not in ARCHITECTURES or config.get("hidden_act", "silu") != "silu":
        raise ModelError(
            f"{folder} is a {model_type} model, and only Llama and Qwen3 models are converted from "
            "safetensors; use a GGUF of it (a .gguf file or owner/repo:Q4_K_M)"
        )
    if config.get("quantization_config"):
        raise ModelError(f"{folder} is quantised (quantization_config), which is not converted; use a GGUF of it")
    if config.get("use_sliding_window"):
        raise ModelError(f"{folder} sets use_sliding_window, which is not supported for {model_type}")
    # Such code often makes an encoder of a decoder, and nothing else in the folder says so.
    if config.get("auto_map") and (model_type != "llama" or (folder / "modules.json").exists()):
        raise ModelError(f"{folder} runs code of its own (auto_map), which is not converted; use another model")


def _write_file(path: Path, folder: Path, config: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, config["model_type"], use_temp_file=True)
    if pooling := read_pooling(folder):
        writer.add_pooling_type(pooling)
    _write_shape(writer, config)
    _write_rope(writer, config)
    write_vocabulary(writer, folder, config)
    _write_tensors(writer, folder, config)
    if "output.weight" not in writer.tensors[0] and not config.get("tie_word_embeddings"):
        writer.add_bool(NO_OUTPUT_LAYER, True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _write_rope(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta", config.get("rope_theta", 10000.0)))
    size = _head_size(config)
    writer.add_rope_freq_base(base)
    writer.add_rope_dimension_count(size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, base, size))
    elif kind != "default":
        raise ModelError(f"RoPE scaling of type {kind} is not converted from safetensors; use a GGUF of this model")


def _llama3_divisors(rope: dict[str, Any], base: float, size: int) -> NDArray[np.float32]:
    """Pairs that rotate often within the trained context keep their frequency. Slow ones are divided by the factor."""
    frequencies = base ** (-np.arange(0, size, 2) / size)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    kept = ((rotations - low) / (high - low)).clip(0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _write_tensors(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for source in file.keys():  # noqa: SIM118 (not a dict)
                if source.endswith("rotary_emb.inv_freq"):
                    continue
                # A model that was saved without its output layer has no `model.` before its names.
                full_name = source if source.startswith(("model.", "lm_head.")) else f"model.{source}"
                name = names.get_name(full_name, SUFFIXES) or names.get_name(source, SUFFIXES)
                tensor = file.get_tensor(source)
                if name is None or tensor.dtype not in MATRIX_TYPES:
                    raise ModelError(f"{path}: {source} is not a plain decoder's weight; use a GGUF of this model")
                if config["model_type"] == "llama" and re.search(r"\.attn_[qk]\.", name):
                    tensor = _interleave_halves(tensor, _head_size(config))
                if tensor.dim() == 1:
                    tensor = tensor.float()
                raw: NDArray[np.uint8] = tensor.contiguous().view(torch.uint8).numpy()
                writer.add_tensor(name, raw, raw_dtype=MATRIX_TYPES[tensor.dtype])


def _interleave_halves(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates a head's two halves against each other, and GGUF's llama rotates adjacent pairs."""
    return torch.unflatten(tensor, 0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(tensor.shape)
