"""Gemma 3 and Gemma 4: mostly window layers, and a norm both before and after each part of a block."""

from torch import Tensor

from prefixq_engine.errors import ModelError
from prefixq_engine.layers.attention import Attention, read_key_values, read_window
from prefixq_engine.layers.experts import Experts
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.norm import read_rms_norm, rms_epsilon
from prefixq_engine.layers.rope import Rope, read_local_rope, read_rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.weights.gguf_file import GGUFFile

LAYERS_OF_27B = 62


def build(weights: Weights) -> Decoder:
    file = weights.file
    layers = file.require("block_count")
    kinds = [_read_kind(file, layer) for layer in range(layers)]
    ropes = _read_ropes(weights, kinds)
    scale = _attention_scale(weights, kinds)
    own_kinds, kv_sources = _share_kv(file, kinds)
    if kv_sources:
        weights.backend.keep_together(min(kv_sources.values()))
    extra_size = file.get("embedding_length_per_layer_input", 0)

    blocks = []
    for layer, kind in enumerate(kinds):
        own = weights.of_layer(layer)
        attention = Attention(
            own,
            layer,
            kind,
            ropes[kind.rolls],
            scale=scale,
            normed_values=file.architecture == "gemma4",
            shares_kv_of=kv_sources.get(layer),
        )
        blocks.append(_Block(own, layer, attention, extra_size))
    extras = _PerLayerEmbeddings(weights.of_layer(0), layers, extra_size) if extra_size else None
    output_norm = read_rms_norm(weights, "output_norm")
    return Decoder(weights, blocks, own_kinds, output_norm, input_scale=weights.width**0.5, extras=extras)


def _read_kind(file: GGUFFile, layer: int) -> KeyValues:
    window = read_window(file, layer, period=6) if file.get("attention.sliding_window") else None
    return read_key_values(file, layer, window)


def _read_ropes(weights: Weights, kinds: list[KeyValues]) -> dict[bool, Rope]:
    """The RoPE of the window layers under True, and that of the global layers under False."""
    head_sizes = {kind.rolls: kind.head_size for kind in kinds}
    ropes: dict[bool, Rope] = {}
    for has_window, head_size in head_sizes.items():
        if has_window:
            ropes[has_window] = read_local_rope(weights.file, head_size)
        else:
            if weights.file.architecture == "gemma4":
                weights.tensor("rope_freqs.weight", -1)  # Required: nothing else says that most pairs do not rotate.
            ropes[has_window] = read_rope(weights, head_size, halves=True)
    return ropes


def _attention_scale(weights: Weights, kinds: list[KeyValues]) -> float | None:
    """None stands for the usual scale. Files do not record that Gemma 3 27B has another, so its depth tells."""
    if weights.file.architecture == "gemma4":
        return 1.0
    if len(kinds) == LAYERS_OF_27B:
        return float((weights.width // kinds[0].heads) ** -0.5)
    return None


def _share_kv(file: GGUFFile, kinds: list[KeyValues]) -> tuple[dict[int, KeyValues], dict[int, int]]:
    """KV sharing: the last layers may read the keys and values of the last layer of their kind that has its own.

    Returns the kinds of the layers that have their own, and for each other layer the one that it reads.
    """
    shared_layers = file.get("attention.shared_kv_layers", 0)
    own_kinds = dict(enumerate(kinds[: len(kinds) - shared_layers]))
    last_of_kind = {kind: layer for layer, kind in own_kinds.items()}
    if any(kind not in last_of_kind for kind in kinds):
        raise ModelError(f"{file.paths[0]}: attention.shared_kv_layers leaves a layer no keys; use the main model")
    sources = {layer: last_of_kind[kind] for layer, kind in enumerate(kinds) if layer not in own_kinds}
    return own_kinds, sources


class _Block:
    def __init__(self, weights: Weights, layer: int, attention: Attention, extra_size: int) -> None:
        block = f"blk.{layer}"
        self.mixer = attention
        self.norm = read_rms_norm(weights, f"{block}.attn_norm")
        self._post_attention_norm = read_rms_norm(weights, f"{block}.post_attention_norm")
        self._feed_forward_norm = read_rms_norm(weights, f"{block}.ffn_norm")
        self._post_feed_forward_norm = read_rms_norm(weights, f"{block}.post_ffw_norm")
        self._feed_forward = read_feed_forward(weights, layer, "gelu")
        self._experts = _ParallelExperts(weights, layer) if f"{block}.ffn_gate_inp.weight" in weights else None
        self._per_layer_input = _PerLayerInput(weights, block, extra_size) if extra_size else None
        scale = weights.optional(f"{block}.layer_output_scale.weight", 1)
        self._scale = None if scale is None else float(scale)

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        """`mixed` is the attention's result before its output matmul, and `extra` the layer's own embedding."""
        x = self._post_attention_norm(self.mixer.output(mixed)).add_(x)  # [rows, width]
        update = self._feed_forward(self._feed_forward_norm(x))
        if self._experts:
            update = self._experts(x, update)
        x = self._post_feed_forward_norm(update).add_(x)
        if self._per_layer_input:
            x = self._per_layer_input(x, extra).add_(x)
        if self._scale is not None:
            x.mul_(self._scale)
        return x


class _ParallelExperts:
    """Experts that stand beside the dense feed-forward network."""

    def __init__(self, weights: Weights, layer: int) -> None:
        block = f"blk.{layer}"
        self._experts = Experts(weights, layer, "gelu")
        self._dense_norm = read_rms_norm(weights, f"{block}.post_ffw_norm_1")
        self._input_norm = read_rms_norm(weights, f"{block}.pre_ffw_norm_2")
        self._output_norm = read_rms_norm(weights, f"{block}.post_ffw_norm_2")
        gains = weights.tensor(f"{block}.ffn_gate_inp.scale", weights.width) * weights.width**-0.5
        self._router_norm = weights.backend.rms_norm(gains, rms_epsilon(weights))

    def __call__(self, x: Tensor, dense: Tensor) -> Tensor:
        """The sum of the dense network's result and the experts', each normed. All are [rows, width]."""
        sparse = self._experts(self._input_norm(x), routed_by=self._router_norm(x))
        return self._dense_norm(dense).add_(self._output_norm(sparse))


class _PerLayerEmbeddings:
    """Gives each token a small embedding of its own for each layer."""

    def __init__(self, weights: Weights, layers: int, size: int) -> None:
        self._layers = layers
        self._size = size
        self._table = weights.backend.embedding(weights.matrix("per_layer_token_embd.weight", -1, layers * size))
        self._projection = weights.linear("per_layer_model_proj", layers * size, weights.width)
        self._projection_scale = weights.width**-0.5
        self._norm = read_rms_norm(weights, "per_layer_proj_norm", size)

    def __call__(self, tokens: Tensor, x: Tensor) -> Tensor:
        """Takes the tokens and their ordinary embeddings, [rows, width]. Returns [rows, layers, size]."""
        projected = self._projection(x).mul_(self._projection_scale)  # [rows, layers * size]
        projected = self._norm(projected.view(-1, self._layers, self._size))
        looked_up = self._table(tokens).view(projected.shape).mul_(self._size**0.5)
        return projected.add_(looked_up).mul_(0.5**0.5)


class _PerLayerInput:
    """Turns one layer's part of the `_PerLayerEmbeddings` into an update of the residual stream."""

    def __init__(self, weights: Weights, block: str, size: int) -> None:
        self._gate = weights.linear(f"{block}.inp_gate", size, weights.width)
        self._projection = weights.linear(f"{block}.proj", weights.width, size)
        self._norm = read_rms_norm(weights, f"{block}.post_norm")

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        gated = self._gate.activated(x, "gelu").mul_(embedding)  # [rows, size]
        return self._norm(self._projection(gated))  # [rows, width]
