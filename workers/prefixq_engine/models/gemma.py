"""Gemma 3 and Gemma 4: mostly window layers, and a norm both before and after each part of a block."""

from collections.abc import Callable

from torch import Tensor

from prefixq_engine.errors import ModelError
from prefixq_engine.layers.attention import Attention, read_key_values, read_window
from prefixq_engine.layers.experts import Experts
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.norm import read_rms_norm, rms_epsilon
from prefixq_engine.layers.rope import read_local_rope, read_rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder

LAYERS_OF_27B = 62


class _Block:
    def __init__(self, weights: Weights, layer: int, mixer: Attention, extra_size: int) -> None:
        block = f"blk.{layer}"
        self.mixer = mixer
        self.norm, self._after_mixer, self._before_dense, self._after_networks = (
            read_rms_norm(weights, f"{block}.{name}_norm") for name in ("attn", "post_attention", "ffn", "post_ffw")
        )
        self._dense = read_feed_forward(weights, layer, "gelu")
        self._with_experts = _with_experts(weights, layer) if f"{block}.ffn_gate_inp.weight" in weights else None
        self._extra = _extra_input(weights, block, extra_size) if extra_size else None
        scale = weights.optional(f"{block}.layer_output_scale.weight", 1)
        self._scale = None if scale is None else float(scale)

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        x = self._after_mixer(self.mixer.output(mixed)).add_(x)
        dense = self._dense(self._before_dense(x))
        x = self._after_networks(self._with_experts(x, dense) if self._with_experts else dense).add_(x)
        if self._extra:
            x = self._extra(x, extra).add_(x)
        return x if self._scale is None else x.mul_(self._scale)


def _with_experts(weights: Weights, layer: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Adds the experts' result to that of the dense network, which stands beside them."""
    experts, width = Experts(weights, layer, "gelu"), weights.width
    after_dense, before, after = (
        read_rms_norm(weights, f"blk.{layer}.{name}")
        for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
    )
    routing = weights.backend.rms_norm(
        weights.tensor(f"blk.{layer}.ffn_gate_inp.scale", width) * width**-0.5, rms_epsilon(weights)
    )
    return lambda x, dense: after_dense(dense).add_(after(experts(before(x), routing(x))))


def _extra_input(weights: Weights, block: str, size: int) -> Callable[[Tensor, Tensor], Tensor]:
    gate = weights.linear(f"{block}.inp_gate", size, weights.width)
    projection = weights.linear(f"{block}.proj", weights.width, size)
    norm = read_rms_norm(weights, f"{block}.post_norm")
    return lambda x, extra: norm(projection(gate.activated(x, "gelu").mul_(extra)))


def _per_layer_embeddings(weights: Weights, layers: int, size: int) -> Callable[[Tensor, Tensor], Tensor]:
    table = weights.backend.embedding(weights.matrix("per_layer_token_embd.weight", -1, layers * size))
    projection = weights.linear("per_layer_model_proj", layers * size, weights.width)
    norm, scale = read_rms_norm(weights, "per_layer_proj_norm", size), weights.width**-0.5

    def embed(tokens: Tensor, x: Tensor) -> Tensor:
        projected = norm(projection(x).mul_(scale).view(-1, layers, size))
        looked_up = table(tokens).view(projected.shape).mul_(size**0.5)
        return projected.add_(looked_up).mul_(0.5**0.5)

    return embed


def build(weights: Weights) -> Decoder:
    file, layers = weights.file, weights.file.require("block_count")
    fourth, windowed = file.architecture == "gemma4", file.get("attention.sliding_window")
    kinds = [read_key_values(file, n, read_window(file, n, period=6) if windowed else None) for n in range(layers)]
    sizes = {kind.rolls: kind.head_size for kind in kinds}
    ropes = {
        local: read_local_rope(file, size, weights.backend) if local else read_rope(weights, size, halves=True)
        for local, size in sizes.items()
    }
    scale = 1.0 if fourth else (weights.width // kinds[0].heads) ** -0.5 if layers == LAYERS_OF_27B else None

    # The last layers may have no keys and values of their own, and read those of the last layer like them that has.
    writers = dict(enumerate(kinds[: layers - file.get("attention.shared_kv_layers", 0)]))
    lenders = {kind: layer for layer, kind in writers.items()}
    if not set(kinds) <= set(lenders):
        raise ModelError(f"{file.paths[0]}: attention.shared_kv_layers leaves a layer no keys; use the main model")
    extra_size = file.get("embedding_length_per_layer_input", 0)
    blocks = []
    for layer, kind in enumerate(kinds):
        lender = None if layer in writers else lenders[kind]
        mixer = Attention(
            weights, layer, kind, ropes[kind.rolls], scale=scale, normed_values=fourth, borrows_from=lender
        )
        blocks.append(_Block(weights, layer, mixer, extra_size))
    extras = _per_layer_embeddings(weights, layers, extra_size) if extra_size else None
    output_norm = read_rms_norm(weights, "output_norm")
    return Decoder(weights, blocks, writers, output_norm, input_scale=weights.width**0.5, extras=extras)
