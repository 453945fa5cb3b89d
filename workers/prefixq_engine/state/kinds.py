"""What a layer remembers between tokens. An architecture declares one kind per layer, and nothing more."""

from dataclasses import dataclass

ELEMENT_BYTES = 4


@dataclass(frozen=True)
class FullAttention:
    """Keys and values of every position, shared to the exact token."""

    heads: int
    kv_heads: int
    head_size: int

    @property
    def slot_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * ELEMENT_BYTES


StateKind = FullAttention
