"""Build a model from its file's header alone, to make the checks of loading before any weight is read."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.operations import (
    Activation,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    Linear,
    Lookup,
    Mixture,
    Norm,
    OutputLayer,
)
from prefixq_engine.backends.staging import Staging
from prefixq_engine.layers.weights import Weights
from prefixq_engine.models.loading import build_model
from prefixq_engine.models.registry import check_supported
from prefixq_engine.state.kinds import StateKind
from prefixq_engine.state.memory import Memory
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix


def check_loadable(file: GGUFFile) -> list[StateKind]:
    """Raises ModelError for all that `load_model` would refuse on any backend. Returns the layers' kinds of state.

    The architecture's own code builds the model, so these checks cannot drift away from those of loading.
    """
    check_supported(file)
    model = build_model(_UnreadWeights(file, _Outline()))
    return list(model.state_kinds.values())


class _UnreadWeights(Weights):
    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.ones(self._stored(name, shape).shape)


def _cannot_run(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError("the outline of a model has no weights, and cannot run")


class _UnreadLinear:
    __call__ = activated = times = plus = _cannot_run


class _Outline(Backend):
    """Takes a model's parts, and keeps nothing of them."""

    name = "no device"
    attention_step = recurrent_step = activate = cos_sin = rotate_ = _cannot_run
    sum_rows = softmax = log_softmax = top_k = _cannot_run

    def __init__(self) -> None:
        super().__init__(Memory(), Staging(), weight_bytes=0)

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        return _UnreadLinear()

    def embedding(self, matrix: Matrix) -> Lookup:
        return _cannot_run

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, OutputLayer]:
        return _cannot_run, _UnreadLinear()

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        return FeedForward(_cannot_run, _UnreadLinear())

    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> Mixture:
        return _cannot_run

    def ungated_experts(self, ups: Sequence[Matrix], downs: Sequence[Matrix]) -> Mixture:
        return _cannot_run

    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return _cannot_run

    def layer_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return _cannot_run
