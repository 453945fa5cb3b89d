"""The pre-norm decoder of Llama, Qwen2 (which adds biases) and Qwen3 (which norms queries and keys)."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.kernels.linear import fastest_linear
from prefixq_engine.layers.attention import Attention
from prefixq_engine.layers.feed_forward import FeedForward
from prefixq_engine.layers.norm import RMSNorm
from prefixq_engine.layers.rope import read_rope
from prefixq_engine.state.kinds import FullAttention
from prefixq_engine.state.step import Step
from prefixq_engine.weights.loader import Weights


@dataclass(frozen=True)
class _Block:
    attention_norm: RMSNorm
    attention: Attention
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward


class Llama:
    def __init__(self, weights: Weights) -> None:
        file = weights.file
        width, heads = file.require("embedding_length"), file.require("attention.head_count")
        epsilon = file.require("attention.layer_norm_rms_epsilon")
        head_size = file.get("attention.key_length", width // heads)
        kind = FullAttention(heads, file.get("attention.head_count_kv", heads), head_size)
        self.state_kinds = [kind] * file.require("block_count")

        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights.tensor(f"{name}.weight", width), epsilon)

        self._rope = read_rope(weights, head_size, halves=file.architecture != "llama")
        self._embedding = weights.tensor("token_embd.weight", -1, width)
        self._blocks = [
            _Block(
                norm(f"blk.{layer}.attn_norm"),
                Attention(weights, layer, kind, self._rope, epsilon),
                norm(f"blk.{layer}.ffn_norm"),
                FeedForward(weights, layer),
            )
            for layer in range(len(self.state_kinds))
        ]
        self._output_norm = norm("output_norm")
        tied = "output.weight" not in weights
        self._output = fastest_linear(self._embedding) if tied else weights.linear("output", -1, width)

    def __call__(self, step: Step) -> Tensor:
        x = self._embedding.index_select(0, step.tokens)
        turns = self._rope.turns(step.positions)
        for block in self._blocks:
            mixed = block.attention(block.attention_norm(x), turns, step)
            if block is self._blocks[-1]:  # All state is written: only rows that are sampled matter from here on.
                x, mixed = x[step.sampled_rows], mixed[step.sampled_rows]
                if not len(x):
                    return x
            x = block.attention.output.plus(mixed, x)
            x = block.feed_forward.plus(block.feed_forward_norm(x), x)
        return self._output(self._output_norm(x))
