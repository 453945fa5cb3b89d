"""Tells a job that breaks the model from a device that is broken, by running prompts that are known to be good."""

import logging

import torch
from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.request import Request
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.state.pools import ModelState
from prefixq_engine.tokens import as_tokens

log = logging.getLogger(__name__)

PROBE_TOKENS = 10
REHEARSAL_TOKENS = 300


class Probe:
    """Runs a fixed prompt beside the cache. Its first result is the yardstick for all later ones."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._first: Tensor | None = None

    def passes(self) -> bool:
        """Whether the logits are numbers, and the same as the first time.

        Repeatable numerics must give the same bits, also when the prompt's last token has a step of its own.
        """
        repeatable = self._model.backend.numerics.repeatable
        try:
            logits = self._logits(step_tokens=PROBE_TOKENS)
            in_two_steps = self._logits(step_tokens=PROBE_TOKENS - 1) if repeatable else logits
        except Exception:
            log.exception("the model fails on a fixed prompt")
            return False
        if self._first is None:
            self._first = logits
        if not logits.isfinite().all():
            return False
        if not repeatable:
            return torch.allclose(logits, self._first, atol=0.05)
        if not (torch.equal(logits, self._first) and torch.equal(logits, in_two_steps)):
            log.error("the model gives other bits for a fixed prompt from one run to the next")
            return False
        return True

    @torch.inference_mode()
    def _logits(self, step_tokens: int) -> Tensor:
        model = self._model
        run = DryRun(model.needs, [list(range(PROBE_TOKENS))], step_tokens=step_tokens)
        state = ModelState(model.state_kinds, run.sizes, model.backend.memory)
        *_, last = (model(Step(model.backend, state, layout)) for layout in run)
        return last


def rehearsal_requests(capacity: int) -> list[Request]:
    """Requests that fill a step and share nothing. Each one's key is its index."""
    length = min(REHEARSAL_TOKENS, capacity // 2)
    prompts = [as_tokens(position % 7 + key for position in range(length)) for key in range(2)]
    return [Request(key, prompt, min(3, length), ignore_eos=True, salt=None) for key, prompt in enumerate(prompts)]
