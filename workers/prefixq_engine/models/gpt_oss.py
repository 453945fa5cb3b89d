"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases."""

from prefixq_engine.layers.attention import Attention, read_key_values, read_window
from prefixq_engine.layers.experts import Experts
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.rope import read_rope, refuse_local_base
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder, PreNormBlock


def build(weights: Weights) -> Decoder:
    file = weights.file
    refuse_local_base(file)
    file.require("rope.scaling.type")  # It is YaRN, and a missing one would be taken for linear.
    layers = range(file.require("block_count"))
    kinds = {layer: read_key_values(file, layer, read_window(file, layer, period=2)) for layer in layers}
    rope = read_rope(weights, kinds[0].head_size, halves=True, rounded_ramp=False)
    blocks = []
    for layer, kind in kinds.items():
        own = weights.of_layer(layer)
        for part in ("attn_output", "ffn_gate_inp"):
            own.tensor(f"blk.{layer}.{part}.bias", -1)  # Required: the layers would take a missing one for zeros.
        block = PreNormBlock(
            norm=read_rms_norm(own, f"blk.{layer}.attn_norm"),
            mixer=Attention(own, layer, kind, rope, has_sinks=True),
            feed_forward_norm=read_rms_norm(own, f"blk.{layer}.post_attention_norm"),
            feed_forward=Experts(own, layer, "clamped_swiglu", biased=True),
        )
        blocks.append(block)
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "output_norm"))
