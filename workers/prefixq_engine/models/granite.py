"""Granite: Llama with multipliers for embeddings, residuals, scores and logits, and maybe experts and Mamba-2."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.backends.operations import Norm
from prefixq_engine.layers.attention import Attention, read_key_values
from prefixq_engine.layers.experts import Experts
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.mamba import Mamba
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.rope import read_rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder, Mixer
from prefixq_engine.state.kinds import StateKind


@dataclass(frozen=True)
class _ScaledBlock:
    """A `Block` that multiplies each part's result by `scale` before it adds it."""

    norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Callable[[Tensor], Tensor]
    scale: float

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        x = self.mixer.output(mixed).mul_(self.scale).add_(x)
        return self.feed_forward(self.feed_forward_norm(x)).mul_(self.scale).add_(x)


def build(weights: Weights) -> Decoder:
    file = weights.file
    is_hybrid = file.architecture == "granitehybrid"
    has_positions = file.get("rope.scaling.finetuned", True)  # The converter uses this key as a switch.
    blocks = []
    kinds: dict[int, StateKind] = {}
    rope = None
    for layer in range(file.require("block_count")):
        own = weights.of_layer(layer)
        mixer: Mixer
        if is_hybrid and not file.of_layer("attention.head_count_kv", layer):
            mixer = Mamba(own, layer)
            kinds[layer] = mixer.kind
        else:
            kinds[layer] = kind = read_key_values(file, layer)
            if has_positions and rope is None:
                rope = read_rope(weights, kind.head_size, halves=False)
            mixer = Attention(own, layer, kind, rope)
        block = _ScaledBlock(
            norm=read_rms_norm(own, f"blk.{layer}.attn_norm"),
            mixer=mixer,
            feed_forward_norm=read_rms_norm(own, f"blk.{layer}.ffn_norm"),
            feed_forward=_read_network(own, layer),
            scale=file.get("residual_scale") or 1.0,
        )
        blocks.append(block)
    divisor = file.get("logit_scale") if is_hybrid else file.require("logit_scale")  # Bamba has none.
    return Decoder(
        weights,
        blocks,
        kinds,
        read_rms_norm(weights, "output_norm"),
        input_scale=file.get("embedding_scale") or 1.0,
        logit_scale=1 / (divisor or 1.0),
    )


def _read_network(weights: Weights, layer: int) -> Callable[[Tensor], Tensor]:
    """A dense network, or experts. A shared expert has no gate here."""
    if f"blk.{layer}.ffn_gate_inp.weight" not in weights:
        return read_feed_forward(weights, layer)
    experts = Experts(weights, layer, shared=False)
    if f"blk.{layer}.ffn_up_shexp.weight" not in weights:
        return lambda x: experts(x, routed_by=x)
    shared = read_feed_forward(weights, layer, suffix="_shexp")
    return lambda x: experts(x, routed_by=x, residual=shared(x))
