"""Nemotron-H: each block has one part, which is Mamba-2, attention without positions, a network or experts."""

from prefixq_engine.layers.attention import Attention, read_key_values
from prefixq_engine.layers.mamba import Mamba
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.routing import read_sigmoid_routing
from prefixq_engine.layers.ungated import UngatedExperts, read_ungated
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Block, Decoder, MixerBlock, Network, NetworkBlock
from prefixq_engine.state.kinds import StateKind

SHARES_EPSILON = 1e-20
"""Was added to the sum of a row's shares in training."""


def build(weights: Weights) -> Decoder:
    file = weights.file
    blocks: list[Block] = []
    kinds: dict[int, StateKind] = {}
    for layer in range(file.require("block_count")):
        own = weights.of_layer(layer)
        norm = read_rms_norm(own, f"blk.{layer}.attn_norm")
        if file.of_layer("feed_forward_length", layer):
            blocks.append(NetworkBlock(norm, _read_network(own, layer)))
        elif file.of_layer("attention.head_count_kv", layer):
            kinds[layer] = kind = read_key_values(file, layer)
            blocks.append(MixerBlock(norm, Attention(own, layer, kind, rope=None)))
        else:
            mamba = Mamba(own, layer)
            kinds[layer] = mamba.kind
            blocks.append(MixerBlock(norm, mamba))
    return Decoder(weights, blocks, kinds, read_rms_norm(weights, "output_norm"))


def _read_network(weights: Weights, layer: int) -> Network:
    if f"blk.{layer}.ffn_gate_inp.weight" not in weights:
        return read_ungated(weights, layer)
    epsilon = SHARES_EPSILON if weights.file.require("expert_weights_norm") else None
    scale = weights.file.require("expert_weights_scale") or 1.0
    return UngatedExperts(weights, layer, read_sigmoid_routing(weights, layer, epsilon, scale))
