"""The order of a step's halves, in which an asynchronous device never waits for the host."""

import time
from typing import NamedTuple

from prefixq_engine.backends.step import LastTokens
from prefixq_engine.request import Completion, Failure
from prefixq_engine.runner import Runner
from prefixq_engine.sampling.open_answers import OpenAnswers, SampledStep, StepOutput


class _UnderWay(NamedTuple):
    sampled: SampledStep
    rows: int
    launched_at: float


class Steps:
    """A step is launched, sampled and finished. Only the last of these waits for the device.

    On a CPU the three run in turn. On a GPU, the next step is launched first, with its tokens still on the GPU. While
    that one runs, the host finishes the last, computes the grammars' masks, and plans again. An answer that stops
    early therefore has one row computed in vain.
    """

    def __init__(self, runner: Runner, answers: OpenAnswers, *, ahead: bool) -> None:
        self._runner = runner
        self._answers = answers
        self._ahead = ahead
        self._under_way: _UnderWay | None = None
        self._finished_at = 0.0

    def advance(self) -> list[Completion | Failure]:
        """Launches a step and finishes one, and returns the answers that ended in that."""
        earlier = self._under_way
        self._under_way = None
        rows_before = self._runner.computed_tokens
        output = self._launch(earlier)
        launched_at = time.monotonic()
        ended = self._finish(earlier) if earlier else []
        if output and (sampled := self._sample(output)):
            step = _UnderWay(sampled, self._runner.computed_tokens - rows_before, launched_at)
            if not self._ahead:
                return self._finish(step)
            if self._answers.by_key:
                self._under_way = step
        elif earlier is None and self._runner.checkpoints:
            self._runner.checkpoints.wait_for_store()
        return ended

    def abandon(self) -> None:
        """Forgets the step that is under way."""
        self._under_way = None

    def _launch(self, earlier: _UnderWay | None) -> StepOutput | None:
        pieces = self._runner.plan()
        if not pieces:
            return None
        by_key = self._answers.by_key
        poolings = {}
        for piece in pieces:
            if not piece.decodes:
                answer = by_key[piece.key]
                answer.start()
                if answer.request.pooling:
                    poolings[piece.key] = answer.request.pooling
        launched = self._runner.launch(pieces, _last_tokens(earlier), poolings)
        if launched is None:
            return None
        answers = [by_key[key] for key in launched.sampled_keys]
        pooled = [(by_key[rows.key], rows) for rows in launched.pooled]
        return StepOutput(answers, launched.logits, launched.prompt_logprobs, pooled)

    def _sample(self, output: StepOutput) -> SampledStep | None:
        """Returns None if memory ran out."""
        sampled = self._runner.within_memory(lambda: self._answers.sample(output))
        if sampled is None:
            for answer in output.answers:
                answer.take_back_draw()
        return sampled

    def _finish(self, step: _UnderWay) -> list[Completion | Failure]:
        step.sampled.wait()
        started_at = max(step.launched_at, self._finished_at)
        self._finished_at = time.monotonic()
        ended = self._answers.finish(step.sampled)
        if checkpoints := self._runner.checkpoints:
            checkpoints.remove(outcome.key for outcome in ended)
            if self._ahead:
                checkpoints.count_step(step.rows, self._finished_at - started_at)
        return ended


def _last_tokens(earlier: _UnderWay | None) -> LastTokens | None:
    choice = earlier.sampled.choice if earlier else None
    if choice is None:
        return None
    return LastTokens(choice.tokens, {answer.sequence.key: index for index, answer in enumerate(choice.answers)})
