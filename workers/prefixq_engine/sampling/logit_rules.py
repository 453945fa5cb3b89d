"""Penalties and grammars, applied to all rows of a step at once. Each kind takes one copy, and nothing waits."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.sampling.sampler import SamplingBackend

RowMasks = Mapping[int, NDArray[np.uint8]]
"""For some rows of a step, a bit for each token that is allowed. Tokens beyond a mask's end are not."""


class LogitRules:
    def __init__(self, backend: SamplingBackend, vocabulary: int, suppressed: list[int]) -> None:
        """Logits may have more columns than the tokenizer's `vocabulary` has tokens."""
        self._backend = backend
        self._vocabulary = vocabulary
        self._suppressed = backend.upload(np.array(suppressed, np.int64))
        every_byte = np.arange(256, dtype=np.uint8)
        self._zero_bits = backend.upload(np.unpackbits(~every_byte, bitorder="little").view(np.int64))
        """For each byte, eight booleans that say which of its bits are 0."""

    def apply(
        self,
        logits: Tensor,
        penalties: Mapping[int, NDArray[np.float32]],
        masked_rows: list[int],
        masks: NDArray[np.uint8] | None,
    ) -> Tensor:
        """Returns the logits to choose from, and leaves `logits` as they are.

        `penalties` has the tables of `Penalties` by row. `masks` has a line for each of `masked_rows`, with a bit for
        each token that is allowed.
        """
        if not (len(self._suppressed) or penalties or masked_rows):
            return logits
        changed = logits.index_fill(1, self._suppressed, -torch.inf).contiguous()
        if penalties:
            self._penalise_(changed, penalties)
        if masks is not None:
            self._mask_(changed, masked_rows, masks)
        return changed

    def _penalise_(self, logits: Tensor, tables: Mapping[int, NDArray[np.float32]]) -> None:
        rows = np.repeat(np.array(list(tables), np.float32), [len(table) for table in tables.values()])
        lines = self._backend.upload(np.column_stack([rows, np.concatenate(list(tables.values()))]))
        row, token, bias, repetition, amount = lines.unbind(1)
        places = row.long() * logits.shape[1] + token.long()
        biased = logits.view(-1).index_select(0, places) + bias
        lowered = torch.where(biased > 0, biased / repetition, biased * repetition)
        logits.view(-1).index_copy_(0, places, lowered + amount)

    def _mask_(self, logits: Tensor, masked_rows: list[int], masks: NDArray[np.uint8]) -> None:
        rows = self._backend.upload(np.array(masked_rows))
        bits = self._backend.upload(masks)
        allowed = bits.new_full((len(logits), bits.shape[1]), 255).index_copy_(0, rows, bits)  # [rows, tokens / 8]
        banned = self._zero_bits.index_select(0, allowed.view(-1).int()).view(torch.bool).view(len(logits), -1)
        known = min(self._vocabulary, logits.shape[1])
        logits[:, :known].masked_fill_(banned[:, :known], -torch.inf)
        logits[:, known:].index_fill_(0, rows, -torch.inf)
