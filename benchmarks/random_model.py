"""Write a quantised model with random weights and the shapes of a real one, to time it without a download."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from benchmarks.gpu_check.shapes import REAL, Shape, shape_of
from prefixq_engine.weights.gguf_file import read_gguf

LAYERS, WIDTH, INNER, VOCABULARY = 24, 1024, 3584, 248_320
HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 256
DELTA_HEADS, DELTA_SIZE, TAPS, INTERVAL = 16, 128, 4, 4
DELTA_WIDTH = DELTA_HEADS * DELTA_SIZE

# llama-server takes checkpoints at message starts only if it can find them in the template, as it can in Qwen's own.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
METADATA = {
    "block_count": LAYERS,
    "context_length": 262_144,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "rope.dimension_count": HEAD_SIZE // 4,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": DELTA_SIZE,
    "ssm.group_count": DELTA_HEADS,
    "ssm.time_step_rank": DELTA_HEADS,
    "ssm.inner_size": DELTA_WIDTH,
    "full_attention_interval": INTERVAL,
}
EVERY_BLOCK = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (INNER, WIDTH),
    "ffn_up.weight": (INNER, WIDTH),
    "ffn_down.weight": (WIDTH, INNER),
}
ATTENTION = {
    "attn_q.weight": (2 * HEADS * HEAD_SIZE, WIDTH),
    "attn_k.weight": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v.weight": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_output.weight": (WIDTH, HEADS * HEAD_SIZE),
    "attn_q_norm.weight": (HEAD_SIZE,),
    "attn_k_norm.weight": (HEAD_SIZE,),
}
DELTA_NET = {
    "attn_qkv.weight": (3 * DELTA_WIDTH, WIDTH),
    "attn_gate.weight": (DELTA_WIDTH, WIDTH),
    "ssm_conv1d.weight": (3 * DELTA_WIDTH, TAPS),
    "ssm_alpha.weight": (DELTA_HEADS, WIDTH),
    "ssm_beta.weight": (DELTA_HEADS, WIDTH),
    "ssm_a": (DELTA_HEADS,),
    "ssm_dt.bias": (DELTA_HEADS,),
    "ssm_norm.weight": (DELTA_SIZE,),
    "ssm_out.weight": (WIDTH, DELTA_WIDTH),
}


def qwen35_small() -> Shape:
    """Qwen3.5-0.8B, a hybrid."""
    layers = (DELTA_NET if (layer + 1) % INTERVAL else ATTENTION for layer in range(LAYERS))
    return Shape("qwen35", METADATA, VOCABULARY, WIDTH, [{**EVERY_BLOCK, **layer} for layer in layers])


def llama_small() -> Shape:
    """Llama-3.2-1B."""
    layers, width, inner, heads, kv_heads, head_size = 16, 2048, 8192, 32, 8, 64
    metadata = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "rope.dimension_count": head_size,
    }
    block = {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * head_size, width),
        "attn_k.weight": (kv_heads * head_size, width),
        "attn_v.weight": (kv_heads * head_size, width),
        "attn_output.weight": (width, heads * head_size),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    return Shape("llama", metadata, 128_256, width, [block] * layers)


def expert_slice() -> Shape:
    """Four layers of Qwen3.5-35B-A3B: three of DeltaNet and one of attention, each with 256 experts and a shared one.

    Its vocabulary has room for SmolLM2's and some padding.
    """
    sizes = replace(REAL["Qwen3.5-35B-A3B"], layers=4, vocabulary=51_200)
    shape = shape_of(sizes)
    for_peers = {
        "attention.value_length": sizes.head_size,
        "rope.dimension_sections": METADATA["rope.dimension_sections"],
        "expert_feed_forward_length": sizes.inner,
        "expert_shared_feed_forward_length": sizes.inner,
    }
    return replace(shape, metadata={**shape.metadata, **for_peers})


SHAPES = {"qwen35-0.8b": qwen35_small(), "llama-1b": llama_small(), "expert-slice": expert_slice()}


def start_file(path: Path, model: Shape, tokenizer: Mapping[str, Any]) -> gguf.GGUFWriter:
    """A writer that has all the metadata, with the vocabulary padded to the model's."""
    metadata = {f"{model.architecture}.{key}": value for key, value in model.metadata.items()} | dict(tokenizer)
    tokens, types = tokenizer["tokenizer.ggml.tokens"], tokenizer["tokenizer.ggml.token_type"]
    padding = range(len(tokens), model.vocabulary)
    metadata["tokenizer.ggml.tokens"] = tokens + [f"pad{index}" for index in padding]
    metadata["tokenizer.ggml.token_type"] = types + [int(gguf.TokenType.NORMAL)] * len(padding)
    metadata["tokenizer.chat_template"] = CHATML
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    return writer


def write_random_model(path: Path, model: Shape, tokenizer: Mapping[str, Any], kind: Type) -> None:
    """Matrices get the type `kind`, except for convolutions and routers, which real files keep in float32 too."""
    writer = start_file(path, model, tokenizer)
    random = np.random.default_rng(0)
    output_head = "output.weight" if "output.weight" in model.others else "token_embd.weight"
    for name, shape in model.tensors.items():
        if len(shape) == 3:
            writer.add_tensor(name, _stacked_experts(random, shape, kind), raw_dtype=kind)
            continue
        weight = _normal(random, shape)
        if name == output_head:  # It then says only padding, and never the broken UTF-8 that peers refuse.
            weight[: len(tokenizer["tokenizer.ggml.tokens"])] *= 0.1
        if name.endswith("ssm_a"):
            writer.add_tensor(name, -np.geomspace(0.001, 8, len(weight), dtype=np.float32))
        elif len(shape) == 1 or "conv1d" in name or "ffn_gate_inp" in name:
            writer.add_tensor(name, weight + ("norm" in name))
        else:
            writer.add_tensor(name, gguf.quants.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _normal(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Weights that keep the size of the rows that they multiply."""
    deviation: float = shape[-1] ** -0.5
    return random.standard_normal(shape, np.float32) * np.float32(deviation)


def _stacked_experts(random: np.random.Generator, shape: tuple[int, ...], kind: Type) -> NDArray[Any]:
    """[experts, outputs, bytes]. Quantising all would take minutes, so each draws its blocks from one matrix's."""
    experts, outputs, _ = shape
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = gguf.quants.quantize(_normal(random, shape[1:]), kind).reshape(-1, block_bytes)
    drawn = random.integers(0, len(blocks), experts * len(blocks))
    return blocks.take(drawn, 0).reshape(experts, outputs, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--tokenizer", type=Path, required=True, help="a .gguf file whose vocabulary is padded and used"
    )
    parser.add_argument("--shape", choices=SHAPES, default="qwen35-0.8b")
    parser.add_argument("--type", choices=("Q8_0", "Q4_0"), default="Q8_0", help="of the matrices")
    arguments = parser.parse_args()
    model = SHAPES[arguments.shape]

    tokenizer = {key: value for key, value in read_gguf(arguments.tokenizer).metadata.items() if "tokenizer." in key}
    if len(tokenizer["tokenizer.ggml.tokens"]) > model.vocabulary:
        parser.error(f"{arguments.shape} has room for {model.vocabulary:,} tokens; give a smaller --tokenizer")
    write_random_model(arguments.output, model, tokenizer, Type[arguments.type])


if __name__ == "__main__":
    main()
