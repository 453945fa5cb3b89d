"""What the engine needs from an architecture."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from prefixq_engine.state.kinds import StateKind
from prefixq_engine.state.step import Step


class Model(Protocol):
    @property
    def state_kinds(self) -> Sequence[StateKind]:
        """One for each layer."""

    def __call__(self, step: Step) -> Tensor:
        """The logits of `step.sampled_rows`."""
