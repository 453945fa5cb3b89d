"""Model files of random blocks. Any bytes are valid weights once their factors are sane, so nothing is quantised."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from benchmarks.gpu_check.prompts import vocabulary
from benchmarks.gpu_check.shapes import Shape
from benchmarks.random_model import start_file
from prefixq_engine.weights.gguf_file import GGUFFile, read_gguf

DISTINCT_BLOCKS, MEASURED_BLOCKS = 4096, 128
FACTORS_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(
    ("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)
)
"""Where a block has its scale, and that of its minimums. The other types have one scale, at the start."""
ROLES = {
    Type.F32: "ffn_gate_inp ssm_conv1d conv",
    Type.F16: "ssm_alpha ssm_beta ssm_ba",
    Type.BF16: "proj per_layer_model_proj",
    Type.Q8_0: "ffn_down per_layer_token_embd",
    Type.Q4_0: "ffn_gate ffn_up",
    Type.Q4_1: "ffn_down_shexp",
    Type.Q5_0: "attn_output out_proj",
    Type.Q5_1: "inp_gate",
    Type.Q2_K: "ssm_out",
    Type.Q3_K: "attn_gate",
    Type.Q4_K: "attn_q attn_k in_proj ssm_in ffn_gate_exps ffn_up_exps",
    Type.Q5_K: "output",
    Type.Q6_K: "token_embd attn_v ffn_down_exps",
    Type.IQ4_NL: "ffn_gate_shexp ffn_up_shexp",
    Type.IQ4_XS: "attn_qkv",
    Type.MXFP4: "ffn_gate_up_exps",
}


def every_type(model: Shape, name: str) -> Type:
    """A matrix has the same type in all models, which therefore share their compilations."""
    if name.endswith(".bias"):  # The experts' biases, which have a row for each.
        return Type.F32
    return next(kind for kind, roles in ROLES.items() if name.split(".")[-2] in roles.split())


def q4_k_m(model: Shape, name: str) -> Type:
    """Q4_K, with Q6_K for the output head, and for the values and down projections of half the layers."""
    *block, role, _ = name.split(".")
    if role in ("ssm_conv1d", "ffn_gate_inp"):
        return Type.F32
    if role in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        return Type.Q4_K if int(block[1]) % 4 in (1, 2) else Type.Q6_K
    return Type.Q6_K if role == ("output" if "output.weight" in model.others else "token_embd") else Type.Q4_K


def write_model(path: Path, model: Shape, type_of: Callable[[Shape, str], Type]) -> GGUFFile:
    """Holds one tensor in memory at a time."""
    writer, random, shapes = start_file(path, model, vocabulary()), np.random.default_rng(0), model.tensors
    matrices = {name for name, shape in shapes.items() if len(shape) > 1 and shape[-1] > 1 and "norm" not in name}
    types = {name: type_of(model, name) if name in matrices else Type.F32 for name in shapes}
    for name, shape in shapes.items():
        in_bytes = quants.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        if name in matrices:
            writer.write_tensor_data(_matrix(random, types[name], math.prod(shape), shape[-1] ** -0.5))
        else:
            writer.write_tensor_data(_vector(random, model, name, math.prod(shape)).astype(np.float32))
    writer.close()
    return read_gguf(path)


def deepened(file: GGUFFile, layers: int) -> GGUFFile:
    """A model that repeats the file's layers. Each layer still gets its own copy of the weights when it is loaded."""
    stored = file.require("block_count")
    tensors = dict(file.tensors)
    for layer in range(stored, layers):
        source = f"blk.{layer % stored}."
        for tensor in file.tensors.values():
            if tensor.name.startswith(source):
                name = f"blk.{layer}.{tensor.name.removeprefix(source)}"
                tensors[name] = replace(tensor, name=name)
    return GGUFFile(file.paths, file.metadata | {f"{file.architecture}.block_count": layers}, tensors)


def _vector(random: np.random.Generator, model: Shape, name: str, size: int) -> NDArray[Any]:
    if name.endswith("ssm_a"):
        return -np.geomspace(0.001, 1, size)
    if name == "rope_freqs.weight":
        return np.ones(size)
    if "norm" not in name and "scale" not in name:
        return random.normal(0, 0.1, size)
    gains = random.uniform(0.8, 1.2, size)
    if name == "output_norm.weight":  # With tied embeddings, gains of one sign would only repeat the last token.
        return np.where(random.choice([False, True], size), gains, -gains)
    # Gemma 4 leaves the scaling of its scores to this norm.
    return gains / math.sqrt(size) if model.architecture == "gemma4" and "attn_q_norm" in name else gains


def _matrix(random: np.random.Generator, kind: Type, count: int, deviation: float) -> NDArray[Any]:
    """So many weights, with a mean of about zero."""
    weights, size = GGML_QUANT_SIZES[kind]
    if weights == 1:
        return quants.quantize(random.normal(0, deviation, (1, count)).astype(np.float32), kind)
    count //= weights
    blocks = random.integers(0, 256, (min(count, DISTINCT_BLOCKS), size), np.uint8)

    def with_factors(*factors: Any) -> NDArray[np.float32]:
        for at, factor in zip(places, factors, strict=True):
            blocks[:, at : at + 2] = np.full((len(blocks), 1), factor, np.float16).view(np.uint8)
        return quants.dequantize(blocks[:MEASURED_BLOCKS], kind)

    if kind == Type.MXFP4:  # Its scale is a power of two.
        blocks[:, 0] = random.integers(127, 129, len(blocks))
        blocks[:, 0] -= round(math.log2(quants.dequantize(blocks[:MEASURED_BLOCKS], kind).std() / deviation))
    else:
        places = FACTORS_AT.get(kind.name, (0,))
        ratios = [1, -with_factors(1, 0).mean() / with_factors(0, 1).mean()] if len(places) == 2 else [1]
        scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
        scales *= deviation / with_factors(*ratios).std()
        with_factors(*(ratio * scales for ratio in ratios))
    # In random order, because equal rows would give equal logits.
    return blocks if count == len(blocks) else blocks.take(random.integers(0, len(blocks), count), 0)
