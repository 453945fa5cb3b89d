"""What a layer remembers between tokens. An architecture declares one kind per layer, and nothing more."""

from collections.abc import Iterable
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
        return self.window is not None

    @property
    def slot_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * ELEMENT_BYTES


@dataclass(frozen=True)
class Recurrent:
    """A convolution's last inputs, and a matrix for each head. A slot holds all of it, as of one position."""

    channels: int
    taps: int
    heads: int
    key_size: int
    value_size: int
    rolls = True
    window = None

    @property
    def slot_bytes(self) -> int:
        return ((self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size) * ELEMENT_BYTES


StateKind = KeyValues | Recurrent


def total_needs(kinds: Iterable[StateKind], key_bytes: int = ELEMENT_BYTES) -> MemoryNeeds:
    """`key_bytes` is the size of one number of the keys and values."""
    kinds = list(kinds)
    windows = {kind.window for kind in kinds if kind.rolls}
    assert len(windows) <= 1, "all layers whose state rolls share one pool, so they must roll alike"
    sizes = [
        (k.rolls, k.slot_bytes * key_bytes // ELEMENT_BYTES if isinstance(k, KeyValues) else k.slot_bytes)
        for k in kinds
    ]
    token_bytes, rolling_bytes = (sum(size for rolls, size in sizes if rolls == which) for which in (False, True))
    return MemoryNeeds(token_bytes, rolling_bytes, windows.pop() if windows else None)
