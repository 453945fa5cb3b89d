"""The codebooks of the IQ1, IQ2 and IQ3 types, which come from the gguf package.

An entry is four or eight neighbouring weights, and each is one of a few levels. So a weight can do without its entry:
its code is its level's number, with one bit above it for its sign. In IQ1, that bit is the sign of a small shift.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from torch import Tensor

TABLE_SIZE = 16
EIGHTHS = 8
"""IQ1's values are whole numbers once they are multiplied by this."""


def code_table(kind: Type) -> tuple[int, ...]:
    """The whole number that each code stands for, or 0 if no weight has that code."""
    levels = _described(kind).grid_map
    if kind in (Type.IQ1_S, Type.IQ1_M):
        shift = float(quants.IQ1_S.delta)
        positive = [round(EIGHTHS * (level + shift)) for level in levels]
        negative = [round(EIGHTHS * (level - shift)) for level in levels]
    else:
        positive = list(levels)
        negative = [-level for level in levels]
    unused = [0] * ((1 << _level_bits(kind)) - len(levels))
    table = [*positive, *unused, *negative]
    return (*table, *[0] * (TABLE_SIZE - len(table)))


def look_up(kind: Type, indices: Tensor, signs: Tensor) -> Tensor:
    """The codes, [blocks, weights], of the entries at `indices`. `signs` has a byte for each eight weights."""
    levels = _pick(_entries(kind), indices)
    sign_bits = _pick(_spread_bits(_level_bits(kind)), signs)
    return levels | sign_bits


def with_eighth_sign(seven_signs: Tensor) -> Tensor:
    """Some types store seven signs of eight, from which the last follows."""
    completed = torch.from_numpy(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8).copy())
    return _pick(completed, seven_signs)


def _pick(table: Tensor, indices: Tensor) -> Tensor:
    """The bytes of the table's items at `indices`, with a row for each of theirs."""
    items = table.to(indices.device).index_select(0, indices.flatten().int())
    return items.view(torch.uint8).view(len(indices), -1)


def _described(kind: Type) -> Any:
    """The gguf package's class for the type."""
    return getattr(quants, kind.name)


def _level_bits(kind: Type) -> int:
    return (len(_described(kind).grid_map) - 1).bit_length()


@cache
def _entries(kind: Type) -> Tensor:
    """An integer for each entry, whose bytes are the numbers of its weights' levels."""
    described = _described(kind)
    described.init_grid()
    is_level = described.grid.reshape(*described.grid_shape, 1) == np.array(described.grid_map)
    numbers = is_level.argmax(2).astype(np.uint8)  # [entries, weights]
    return torch.from_numpy(numbers.view(f"i{numbers.shape[1]}").ravel())


@cache
def _spread_bits(place: int) -> Tensor:
    """An integer for each byte. Its byte i has that byte's bit i, moved to `place`."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy((bits << place).view(np.int64).ravel())
