"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, gated attention in the others, and maybe experts."""

from prefixq_engine.layers.attention import Attention, read_key_values
from prefixq_engine.layers.delta_net import DeltaNet
from prefixq_engine.layers.experts import read_dense_or_experts
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.rope import read_rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder, Mixer, PreNormBlock
from prefixq_engine.state.kinds import StateKind


def build(weights: Weights) -> Decoder:
    file = weights.file
    # The last blocks may be there to guess further tokens ahead, which changes no answer.
    layers = file.require("block_count") - file.get("nextn_predict_layers", 0)
    for layer in range(layers, file.require("block_count")):
        weights.skip(f"blk.{layer}.")
    # Qwen3.5 gives each rotated pair to one of three axes. Text has the same position on all of them.
    rope = read_rope(weights, file.require("attention.key_length"), halves=True)
    interval = file.get("full_attention_interval", 4)

    blocks = []
    kinds: dict[int, StateKind] = {}
    for layer in range(layers):
        mixer: Mixer
        if file.of_layer("attention.recurrent_layers", layer, (layer + 1) % interval):
            mixer = DeltaNet(weights, layer, tiled=file.architecture != "qwen3next")
            kinds[layer] = mixer.kind
        else:
            kind = kinds[layer] = read_key_values(file, layer)
            mixer = Attention(weights, layer, kind, rope, gated=True)
        before, between = (read_rms_norm(weights, f"blk.{layer}.{name}_norm") for name in ("attn", "post_attention"))
        blocks.append(PreNormBlock(before, mixer, between, read_dense_or_experts(weights, layer)))
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "output_norm"))
