"""How a step's indices get to where the model runs. On the host they are there already."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Staging:
    rows = 0
    """The size to which a step is padded, if it is."""
    sampled_rows = 0
    """Likewise for the rows that are sampled."""

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        """Returns the array as a tensor on the device.

        In a padded step the tensor has `room` lines, by default one for each row. The spare ones are filled with
        `padding`, unless that is None.
        """
        return torch.from_numpy(array)

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        """An array on the host that gets to the device without a copy on the way. Once sent, it must not change."""
        return np.empty(shape, dtype)

    @property
    def narrowed(self) -> "Staging":
        """The staging of the step's sampled rows alone."""
        return self
