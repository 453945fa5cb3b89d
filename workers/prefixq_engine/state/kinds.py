"""What a layer remembers between tokens. An architecture declares one kind per layer, and nothing more."""

from collections.abc import Collection
from dataclasses import dataclass

from prefixq_engine.cache.budget import MemoryNeeds

ELEMENT_BYTES = 4


@dataclass(frozen=True)
class KeyValues:
    """Attention's keys and values. A slot holds one token's."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    """A query sees so many keys, its own among them. None is full attention."""

    @property
    def rolls(self) -> bool:
        """Whether it is rolling state, whose slots are given up as a sequence moves on."""
        return self.window is not None

    @property
    def slot_bytes(self) -> int:
        """In float32."""
        return 2 * self.kv_heads * self.head_size * ELEMENT_BYTES


@dataclass(frozen=True)
class Recurrent:
    """A convolution's last inputs, and a matrix for each head. A slot holds all of it, as of one position."""

    channels: int
    taps: int
    heads: int = 0
    """With none, the convolution's inputs are the whole state."""
    key_size: int = 0
    value_size: int = 0
    rolls = True
    window = None

    @property
    def slot_bytes(self) -> int:
        """In float32."""
        return ((self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size) * ELEMENT_BYTES


@dataclass(frozen=True)
class StateSpace(Recurrent):
    """Mamba-2's. Its matrices advance by a selective scan, and not by the delta rule."""

    groups: int = 1
    """Neighbouring heads share their queries and keys, of which a row has so many."""


StateKind = KeyValues | Recurrent


def total_needs(kinds: Collection[StateKind], key_bytes: int = ELEMENT_BYTES) -> MemoryNeeds:
    """Sums over a model's layers. `key_bytes` is the size of one number of the keys and values."""

    def slot_bytes(kind: StateKind) -> int:
        return kind.slot_bytes * key_bytes // ELEMENT_BYTES if isinstance(kind, KeyValues) else kind.slot_bytes

    windows = {kind.window for kind in kinds if kind.rolls}
    assert len(windows) <= 1, "all layers whose state rolls share one pool, so they must roll alike"
    return MemoryNeeds(
        token_bytes=sum(slot_bytes(kind) for kind in kinds if not kind.rolls),
        rolling_bytes=sum(slot_bytes(kind) for kind in kinds if kind.rolls),
        window=windows.pop() if windows else None,
    )
