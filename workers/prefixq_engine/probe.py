"""Tells a job that breaks the model from a device that is broken, by running a fixed prompt beside the cache."""

import logging

import torch
from torch import Tensor

from prefixq_engine.models.decoder import Decoder
from prefixq_engine.planning.budget import Needs, PoolSizes
from prefixq_engine.planning.prefix_cache import PrefixCache
from prefixq_engine.planning.scheduler import Scheduler, StepLimits
from prefixq_engine.planning.sequence import Sequence
from prefixq_engine.state.step import ModelState, Step
from prefixq_engine.tokens import as_tokens

log = logging.getLogger(__name__)

TOKENS = 4


class Probe:
    def __init__(self, model: Decoder, needs: Needs) -> None:
        self._model, self._needs = model, needs
        self._first: Tensor | None = None

    @torch.inference_mode()
    def passes(self) -> bool:
        sizes = PoolSizes(TOKENS, TOKENS if self._needs.window else int(self._needs.rolling_bytes > 0))
        scheduler = Scheduler(PrefixCache(self._needs, sizes), StepLimits())
        scheduler.add([Sequence(0, as_tokens(range(TOKENS)), 1, salt=None)])
        try:
            logits = self._model(
                Step(ModelState(self._model.state_kinds, sizes, self._model.backend), scheduler.plan())
            )
        except Exception:
            log.exception("the model fails on a fixed prompt")
            return False
        self._first = logits if self._first is None else self._first
        return bool(logits.isfinite().all()) and torch.allclose(logits, self._first, atol=0.05)
