"""Attention temperature: queries grow with their position, so that attention stays sharp in a long context."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.layers.rope import read_original_context
from prefixq_engine.weights.gguf_file import GGUFFile


@dataclass(frozen=True)
class Temperature:
    """A query is multiplied by 1 + scale * log(1 + position // period)."""

    scale: float
    period: int

    def scale_(self, queries: Tensor, step: Step) -> None:
        """Scales the step's `queries`, [rows, heads, size], in place."""
        queries.mul_(step.once(self, lambda: self._factors(step.positions)))

    def _factors(self, positions: Tensor) -> Tensor:
        """Taken in doubles, so that the last digit of torch's logarithm, which varies, is rounded away."""
        periods = (positions // self.period).double()
        factors = 1 + self.scale * periods.log1p()
        return factors.float()[:, None, None]


def read_temperature(file: GGUFFile) -> Temperature | None:
    """None if the file has none."""
    scale = file.get("attention.temperature_scale")
    return Temperature(scale, read_original_context(file)) if scale else None
