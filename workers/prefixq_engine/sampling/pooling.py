"""From the last layer's rows to an embedding. The host adds them up in order, so no step's size changes a bit."""

import math
from array import array
from typing import NamedTuple

import numpy as np
from torch import Tensor

from prefixq_engine.errors import PromptError
from prefixq_engine.request import Pooling

NOT_NUMBERS = "The model's embedding holds values that are not numbers. Its file may be damaged."


class PooledRows(NamedTuple):
    """The rows of one prompt that a step adds to its embedding."""

    key: int
    """The sequence's."""
    positions: range
    states: Tensor
    """[rows, width] in float32, on their way to the host. Read them only once the device has computed them."""


class Embedding:
    """The sum of a prompt's pooled rows. It is scaled to length 1 at the end, so a mean needs no division."""

    def __init__(self, pooling: Pooling, prompt_length: int, dimensions: int | None) -> None:
        self._positions = range(0 if pooling == Pooling.MEAN else prompt_length - 1, prompt_length)
        self._next_position = self._positions.start
        self._dimensions = dimensions
        self._sum = np.zeros(0)

    def add(self, rows: PooledRows) -> bool:
        """Returns whether it now has all its rows. Raises PromptError if they are not numbers.

        A prompt that has lost its state comes again from its first row, and the sum then starts over.
        """
        states = rows.states.numpy()[:, : self._dimensions]
        if not np.isfinite(states).all():
            raise PromptError(NOT_NUMBERS, "model_error")
        if rows.positions.start == self._positions.start:
            self._sum = np.zeros(states.shape[1], np.float64)
        else:
            assert rows.positions.start == self._next_position
        for state in states:
            self._sum += state
        self._next_position = rows.positions.stop
        return self._next_position == self._positions.stop

    def vector(self) -> "array[float]":
        """In float32, and of length 1 unless it is all zeros."""
        squares = np.square(self._sum).cumsum()  # Unlike `sum`, this has the same order on every machine.
        length = math.sqrt(squares[-1]) or 1.0
        return array("f", (self._sum / length).astype(np.float32).tobytes())
