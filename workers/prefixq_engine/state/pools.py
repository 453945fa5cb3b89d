"""The tensors behind the cache's slots: a pool for each layer that keeps state."""

from collections.abc import Mapping

from prefixq_engine.cache.budget import PoolSizes
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind
from prefixq_engine.state.memory import Memory, PoolView


class KeyValuePool:
    """Keys and values are [kv heads, slots + 1, head size]. The spare slot takes writes that nobody will read."""

    def __init__(self, kind: KeyValues, slots: int, memory: Memory) -> None:
        shape = (2, kind.kv_heads, slots + 1, kind.head_size)
        self.keys, self.values = memory.unwritten(*shape, dtype=memory.key_dtype, slot_axis=2)
        self.views = {
            "keys": memory.view(self.keys, slot_axis=1, rolls=kind.rolls),
            "values": memory.view(self.values, slot_axis=1, rolls=kind.rolls),
        }


class RecurrentPool:
    """It has one slot more, which holds the zeros from which every sequence starts."""

    def __init__(self, kind: Recurrent, slots: int, memory: Memory) -> None:
        self.tails = memory.unwritten(slots + 1, kind.taps - 1, kind.channels)
        """The convolution's last inputs."""
        self.matrices = memory.unwritten(slots + 1, kind.heads, kind.key_size, kind.value_size)
        self.tails[slots] = 0
        self.matrices[slots] = 0
        self.views = {"tails": memory.view(self.tails, slot_axis=0, rolls=True)}
        if kind.heads:
            self.views["matrices"] = memory.view(self.matrices, slot_axis=0, rolls=True)


class ModelState:
    """All of a model's pools, by layer. On the host, a slot takes memory only once it is written."""

    def __init__(self, kinds: Mapping[int, StateKind], sizes: PoolSizes, memory: Memory) -> None:
        self.kinds = kinds
        self.memory = memory
        self._sizes = sizes
        self.key_values: dict[int, KeyValuePool] = {}
        self.recurrent: dict[int, RecurrentPool] = {}
        for layer, kind in kinds.items():
            if isinstance(kind, KeyValues):
                self.key_values[layer] = KeyValuePool(kind, self.slots(kind), memory.of_layer(layer))
            else:
                self.recurrent[layer] = RecurrentPool(kind, self.slots(kind), memory.of_layer(layer))

    def slots(self, kind: StateKind) -> int:
        return self._sizes.rolling if kind.rolls else self._sizes.tokens

    def views(self) -> dict[str, PoolView]:
        """Every tensor of state, in the layers' order, under the name that it has in checkpoints."""
        pools: dict[int, KeyValuePool | RecurrentPool] = {**self.key_values, **self.recurrent}
        return {f"{layer}.{name}": view for layer in self.kinds for name, view in pools[layer].views.items()}

    def kv_names(self) -> list[str]:
        """The names of those that hold keys and values. The others are float32 at every precision."""
        return [f"{layer}.{name}" for layer, pool in self.key_values.items() for name in pool.views]

    def release(self) -> None:
        """Call when no step will use the pools again."""
        for view in self.views().values():
            view.release()
