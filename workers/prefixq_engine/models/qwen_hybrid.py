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
    # The last blocks may be there for multi-token prediction, which changes no answer.
    stored_layers = file.require("block_count")
    layers = stored_layers - file.get("nextn_predict_layers", 0)
    for layer in range(layers, stored_layers):
        weights.skip(f"blk.{layer}.")
    # Qwen3.5 gives each rotated pair to one of three axes. Text has the same position on all of them.
    rope = read_rope(weights, file.require("attention.key_length"), halves=True)
    interval = file.get("full_attention_interval", 4)
    tiled = file.get("ssm.v_head_reordered", file.architecture != "qwen3next")

    blocks = []
    kinds: dict[int, StateKind] = {}
    for layer in range(layers):
        own = weights.of_layer(layer)
        mixer: Mixer  # The part of a block through which a token sees earlier ones.
        recurrent_by_default = (layer + 1) % interval != 0
        if file.of_layer("attention.recurrent_layers", layer, recurrent_by_default):
            mixer = DeltaNet(own, layer, tiled=tiled)
            kinds[layer] = mixer.kind
        else:
            kind = read_key_values(file, layer)
            mixer = Attention(own, layer, kind, rope, gated=True)
            kinds[layer] = kind
        block = PreNormBlock(
            norm=read_rms_norm(own, f"blk.{layer}.attn_norm"),
            mixer=mixer,
            feed_forward_norm=read_rms_norm(own, f"blk.{layer}.post_attention_norm"),
            feed_forward=read_dense_or_experts(own, layer),
        )
        blocks.append(block)
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "output_norm"))
