"""What all architectures have in common: embeddings, a stack of blocks, and an output layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from torch import Tensor

from prefixq_engine.backends.interface import Backend, Shard
from prefixq_engine.backends.operations import Linear, Lookup, Norm, OutputLayer
from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights
from prefixq_engine.sampling.logit_rules import RowMasks
from prefixq_engine.state.kinds import StateKind, total_needs


class Mixer(Protocol):
    """The part of a block that mixes tokens, and so has state: attention or a recurrent layer."""

    output: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Block(Protocol):
    @property
    def norm(self) -> Norm: ...

    @property
    def mixer(self) -> Callable[[Tensor, Step], Tensor]: ...

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        """The rest, in which each row is by itself. `extra` is this block's part of the decoder's `extras`."""


class Network(Protocol):
    def plus(self, x: Tensor, residual: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PreNormBlock:
    norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Network

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        x = self.mixer.output.plus(mixed, x)
        return self.feed_forward.plus(self.feed_forward_norm(x), x)


@dataclass(frozen=True)
class MixerBlock:
    """A `Block` without a network."""

    norm: Norm
    mixer: Mixer

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        return self.mixer.output.plus(mixed, x)


@dataclass(frozen=True)
class NetworkBlock:
    """A `Block` that mixes no tokens, and so has no state."""

    norm: Norm
    network: Network

    def mixer(self, x: Tensor, step: Step) -> Tensor:
        return x

    def finish(self, x: Tensor, mixed: Tensor, extra: Tensor) -> Tensor:
        return self.network.plus(mixed, x)


class Decoder:
    def __init__(
        self,
        weights: Weights,
        blocks: Sequence[Block],
        state_kinds: Mapping[int, StateKind],
        output_norm: Norm,
        *,
        input_scale: float = 1.0,
        logit_scale: float | None = None,
        extras: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """From the tokens and their embeddings, `extras` gives each block another input: [rows, blocks, size].

        `logit_scale` multiplies the logits, in place of the file's value of that name.
        """
        self.state_kinds = state_kinds
        """For each layer that remembers anything."""
        self.backend = weights.backend
        key_bytes = self.backend.memory.key_dtype.itemsize
        self.needs = total_needs(state_kinds.values(), key_bytes)
        """The memory that their state takes."""
        self.shards: Sequence[Shard] = list(_shards(self.backend, len(blocks), state_kinds, key_bytes))
        """One for each device, in the layers' order."""
        self._last_writer = max(*state_kinds, self.shards[-1].layers.start)
        self.narrows = any(not isinstance(block, NetworkBlock) for block in blocks[self._last_writer + 1 :])
        """Whether its last layers only read state, and so run on `Step.narrowed`."""
        self.width = weights.width
        self._blocks = blocks
        self._output_norm = output_norm
        self._input_scale = input_scale
        self._extras = extras
        self._embedding, self._output = _read_ends(weights)
        self._logit_scale = logit_scale or weights.file.get("logit_scale")
        self._logit_cap = weights.file.get("final_logit_softcapping")

    def __call__(self, step: Step) -> Tensor:
        """The logits of `step.sampled_rows`."""
        x = self.hidden(step)
        return self.logits(x[step.sampled_rows] if step.layout.all_rows else x)

    def hidden(self, step: Step) -> Tensor:
        """The last block's result: for all rows if the layout asks for that, and otherwise for the sampled ones."""
        carried: Sequence[Tensor] = ()
        for shard in self.shards:
            inputs = [tensor.to(shard.backend.device) for tensor in carried]
            carried = self.run_shard(shard, step.on(shard.backend), inputs)
        return carried[0]

    def run_shard(self, shard: Shard, step: Step, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Takes the step and the results of the shard before, on this one's device. The last gives `hidden` first."""
        x, extras = inputs or self.embed(step)
        for layer in shard.layers:
            block = self._blocks[layer]
            mixed = block.mixer(block.norm(x), step)
            if layer == self._last_writer and not step.layout.all_rows:  # Only sampled rows matter from here on.
                x, mixed, extras = (tensor[step.sampled_rows] for tensor in (x, mixed, extras))
                if not len(x):
                    break
                if self.narrows:
                    step = step.narrowed
            x = block.finish(x, mixed, extras[:, layer])
        return x, extras

    def logits(self, x: Tensor, masks: RowMasks | None = None) -> Tensor:
        """From rows of `hidden` to [rows, vocabulary], in float32. Those that `masks` do not allow mean nothing."""
        if not len(x):
            return x
        normed = self._output_norm(x)
        logits = self.backend.allowed_logits(self._output, normed, masks) if masks else self._output(normed)
        if self._logit_scale:
            logits *= self._logit_scale
        if self._logit_cap:
            logits = self.backend.activate(logits.div_(self._logit_cap), "tanh").mul_(self._logit_cap)
        return logits

    def final_states(self, x: Tensor) -> Tensor:
        """From rows of `hidden` to what the output layer would read, in float32. Embeddings are made of these."""
        return self._output_norm(x).float()

    def embed(self, step: Step) -> tuple[Tensor, Tensor]:
        """The inputs of the first shard: the tokens' embeddings, and the blocks' extras."""
        x = self._embedding(step.tokens).mul_(self._input_scale)
        return x, self._extras(step.tokens, x) if self._extras else x.new_empty(len(x), len(self._blocks), 0)


def _shards(backend: Backend, blocks: int, kinds: Mapping[int, StateKind], key_bytes: int) -> Iterator[Shard]:
    for own_backend, run in groupby(range(blocks), backend.of_layer):
        layers = list(run)
        needs = total_needs([kinds[layer] for layer in layers if layer in kinds], key_bytes)
        yield Shard(own_backend, range(layers[0], layers[-1] + 1), needs)


def _read_ends(weights: Weights) -> tuple[Lookup, OutputLayer]:
    """The embedding, on the first device, and the output layer, on the last."""
    first = weights.backend.of_layer(0)
    last = weights.backend
    table = weights.matrix("token_embd.weight", -1, weights.width)
    tokens = len(weights.file.metadata.get("tokenizer.ggml.tokens", ()))
    if tokens > table.outputs:
        raise ModelError(
            f"{weights.file.paths[0]} has {tokens:,} tokens, but embeddings for only {table.outputs:,}; "
            "convert the model again"
        )
    if "output.weight" in weights:
        matrix = weights.matrix("output.weight", -1, weights.width)
        return first.embedding(table), last.output_layer(matrix, weights.optional("output.bias", matrix.outputs))
    if first is last:
        return last.tied_embedding(table)
    return first.embedding(table), last.output_layer(table)
