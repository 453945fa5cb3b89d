"""LFM2: a short convolution in most layers, attention in the others, and maybe experts."""

from prefixq_engine.layers.attention import Attention, read_key_values
from prefixq_engine.layers.convolution import ShortConvolution
from prefixq_engine.layers.experts import Experts
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.rope import read_rope
from prefixq_engine.layers.routing import read_sigmoid_routing
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder, Mixer, Network, PreNormBlock
from prefixq_engine.state.kinds import StateKind

SHARES_EPSILON = 1e-6
"""Was added to the sum of a row's shares in training."""


def build(weights: Weights) -> Decoder:
    file = weights.file
    blocks = []
    kinds: dict[int, StateKind] = {}
    rope = None
    for layer in range(file.require("block_count")):
        own = weights.of_layer(layer)
        mixer: Mixer
        if file.of_layer("attention.head_count_kv", layer):
            kinds[layer] = kind = read_key_values(file, layer)
            rope = rope or read_rope(weights, kind.head_size, halves=True)
            mixer = Attention(own, layer, kind, rope)
        else:
            mixer = ShortConvolution(own, layer)
            kinds[layer] = mixer.kind
        block = PreNormBlock(
            norm=read_rms_norm(own, f"blk.{layer}.attn_norm"),
            mixer=mixer,
            feed_forward_norm=read_rms_norm(own, f"blk.{layer}.ffn_norm"),
            feed_forward=_read_network(own, layer),
        )
        blocks.append(block)
    # Despite its name, this norm follows the last block.
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "token_embd_norm"))


def _read_network(weights: Weights, layer: int) -> Network:
    if f"blk.{layer}.ffn_gate_inp.weight" not in weights:
        return read_feed_forward(weights, layer)
    return Experts(weights, layer, route=read_sigmoid_routing(weights, layer, SHARES_EPSILON))
