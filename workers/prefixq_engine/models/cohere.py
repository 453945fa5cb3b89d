"""Command-A and Command-R7B: attention and feed-forward side by side, and positions only in the window layers."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.backends.operations import FeedForward, Norm
from prefixq_engine.layers.attention import Attention, read_key_values, read_window
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.norm import read_layer_norm
from prefixq_engine.layers.rope import read_rope, refuse_local_base
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder


@dataclass(frozen=True)
class _ParallelBlock:
    """A `Block` whose attention and feed-forward network both read the same normed input."""

    norm: Norm
    mixer: Attention
    feed_forward: FeedForward

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        """`mixed` is the attention's result before its output matmul."""
        residual = self.mixer.output.plus(mixed, x)
        return self.feed_forward.plus(self.norm(x), residual)


def build(weights: Weights) -> Decoder:
    file = weights.file
    file.require("logit_scale")  # The decoder would take a missing one for 1.
    refuse_local_base(file)
    layers = range(file.require("block_count"))
    kinds = {layer: read_key_values(file, layer, read_window(file, layer, period=4)) for layer in layers}
    rope = read_rope(weights, kinds[0].head_size, halves=False)
    blocks = []
    for layer, kind in kinds.items():
        own = weights.of_layer(layer)
        block = _ParallelBlock(
            norm=read_layer_norm(own, f"blk.{layer}.attn_norm"),
            mixer=Attention(own, layer, kind, rope if kind.window else None),
            feed_forward=read_feed_forward(own, layer),
        )
        blocks.append(block)
    return Decoder(weights, blocks, kinds, read_layer_norm(weights, "output_norm"))
