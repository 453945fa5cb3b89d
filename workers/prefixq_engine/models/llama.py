"""Llama, Qwen2 (which adds biases) and Qwen3 (which norms queries and keys, and may have experts).

Mistral 3 is Llama with an attention temperature. For text, Qwen3-VL is Qwen3: the three axes of its RoPE all have the
token's position.
"""

from prefixq_engine.layers.attention import Attention, read_key_values
from prefixq_engine.layers.experts import read_dense_or_experts
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.rope import read_rope
from prefixq_engine.layers.temperature import read_temperature
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder, PreNormBlock


def build(weights: Weights) -> Decoder:
    file = weights.file
    kinds = {layer: read_key_values(file, layer) for layer in range(file.require("block_count"))}
    rope = read_rope(weights, kinds[0].head_size, halves=file.architecture not in ("llama", "mistral3"))
    temperature = read_temperature(file)
    blocks = []
    for layer, kind in kinds.items():
        own = weights.of_layer(layer)
        block = PreNormBlock(
            norm=read_rms_norm(own, f"blk.{layer}.attn_norm"),
            mixer=Attention(own, layer, kind, rope, temperature=temperature),
            feed_forward_norm=read_rms_norm(own, f"blk.{layer}.ffn_norm"),
            feed_forward=read_dense_or_experts(own, layer),
        )
        blocks.append(block)
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "output_norm"))
