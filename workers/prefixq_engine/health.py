"""Tells a job that breaks the model from a device that is broken, by running a fixed prompt beside the cache."""

import logging

import torch
from torch import Tensor

from prefixq_engine.backends.step import ModelState, Step
from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import as_tokens

log = logging.getLogger(__name__)

TOKENS = 10
STEP_TOKENS = 9
"""So the second run has a step of many rows and a step of one, which take different ways through the kernels."""


class Probe:
    def __init__(self, model: Decoder, needs: MemoryNeeds) -> None:
        self._model, self._needs = model, needs
        self._first: Tensor | None = None

    def passes(self) -> bool:
        try:
            logits = self._logits(TOKENS)
            self._first = logits if self._first is None else self._first
            if not logits.isfinite().all():
                return False
            if not self._model.backend.numerics.repeatable:
                return torch.allclose(logits, self._first, atol=0.05)
            repeats = torch.equal(logits, self._first) and torch.equal(logits, self._logits(STEP_TOKENS))
        except Exception:
            log.exception("the model fails on a fixed prompt")
            return False
        if not repeats:
            log.error("the model gives other bits for a fixed prompt from one run to the next")
        return repeats

    @torch.inference_mode()
    def _logits(self, step_tokens: int) -> Tensor:
        sizes = PoolSizes(TOKENS, TOKENS if self._needs.window else int(self._needs.rolling_bytes > 0))
        state = ModelState(self._model.state_kinds, sizes, self._model.backend)
        scheduler = Scheduler(PrefixCache(self._needs, sizes), StepLimits(step_tokens))
        scheduler.add([Sequence(0, as_tokens(range(TOKENS)), 1, salt=None)])
        while True:
            logits = self._model(Step(state, scheduler.plan()))
            if len(logits):
                return logits
