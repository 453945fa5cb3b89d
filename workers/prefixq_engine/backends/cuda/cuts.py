"""Where a model's stack of layers is cut, so that each of several GPUs holds a run of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from prefixq_engine.weights.gguf_file import GGUFFile, StoredTensor

BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class WeightBytes:
    """What a model's weights take on GPUs."""

    layers: list[int]
    first: int
    """The embeddings, which are on the first GPU."""
    last: int
    """The output layer, which is on the last."""
    tied: int
    """The embedding that is also the output layer. If there are several GPUs, the last holds it again."""

    @classmethod
    def of(cls, file: GGUFFile, size: Callable[[StoredTensor], int]) -> "WeightBytes":
        layers = [0] * (file.require("block_count") - file.get("nextn_predict_layers", 0))
        first = last = 0
        for name, tensor in file.tensors.items():
            if block := BLOCK.match(name):
                if int(block[1]) < len(layers):
                    layers[int(block[1])] += size(tensor)
            elif name.startswith("output"):
                last += size(tensor)
            else:
                first += size(tensor)
        table = file.tensors.get("token_embd.weight")
        return cls(layers, first, last, size(table) if table and "output.weight" not in file.tensors else 0)

    def held(self, layers: range) -> int:
        """What the GPU with these layers holds."""
        size = sum(self.layers[layers.start : layers.stop])
        if layers.start == 0:
            size += self.first
        if layers.stop == len(self.layers):
            size += self.last + (self.tied if layers.start else 0)
        return size


def cut(weights: WeightBytes, rooms: Sequence[int], together_from: int) -> list[range]:
    """Gives each GPU a run of layers, and the last one at least those from `together_from` on.

    `rooms` are the GPUs' bytes for weights and cache. A token's state is spread over all layers, so the cache ends
    where the first GPU is full. The cuts therefore leave the most memory for each layer on the GPU that has least.
    """

    @cache
    def best(gpu: int, start: int) -> tuple[float, tuple[int, ...]]:
        """For the GPUs from this one on, and the layers from `start` on: that least memory, and each GPU's stop."""
        later_gpus = len(rooms) - 1 - gpu
        if not later_gpus:
            return room_a_layer(gpu, range(start, len(weights.layers))), (len(weights.layers),)
        options = []
        for stop in range(start + 1, together_from - later_gpus + 2):
            least, stops = best(gpu + 1, stop)
            options.append((min(least, room_a_layer(gpu, range(start, stop))), (stop, *stops)))
        return max(options)

    def room_a_layer(gpu: int, layers: range) -> float:
        return (rooms[gpu] - weights.held(layers)) / len(layers)

    _, stops = best(0, 0)
    return [range(start, stop) for start, stop in pairwise([0, *stops])]
