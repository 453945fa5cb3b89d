"""Driving an engine, against the deadline."""

import gc
import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from benchmarks.gpu_check.report import Failed, Report
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Failure, Request

SAME_STATE_ERROR = 0.02
"""For two engines that compute the same rows from the same state, so that only the order of sums may differ."""


@dataclass
class Run:
    answers: list[Completion] = field(default_factory=list)
    """In the order of their keys."""
    steps: list[tuple[float, int, int]] = field(default_factory=list)
    """Each step's seconds, rows, and decoded rows."""
    seconds: float = 0.0
    graph_share: float = 0.0
    """Of the steps, those that ran as a CUDA graph."""


def run(engine: Engine, requests: list[Request], report: Report) -> Run:
    """It ends when the last token has arrived on the host. What earlier runs have cached stays."""
    if len(engine):  # The last run was cut short.
        report.time_left()
        engine.reset()
    result = Run()
    steps_before = engine.steps
    graph_steps_before = engine.graph_steps
    start = time.perf_counter()
    engine.submit(requests)
    while len(engine):
        report.time_left()
        rows, decoded, began = engine.computed_tokens, engine.decoded_tokens, time.perf_counter()
        for outcome in engine.step():
            if isinstance(outcome, Failure):
                raise Failed(outcome.message)
            result.answers.append(outcome)
        seconds = time.perf_counter() - began
        result.steps.append((seconds, engine.computed_tokens - rows, engine.decoded_tokens - decoded))
    result.seconds = time.perf_counter() - start
    result.graph_share = (engine.graph_steps - graph_steps_before) / max(1, engine.steps - steps_before)
    result.answers.sort(key=lambda answer: answer.key)
    return result


def largest_error(answers: list[Completion], expected: list[Completion]) -> float:
    """Of their logprobs. It is infinite if their tokens differ."""
    if [answer.tokens for answer in answers] != [answer.tokens for answer in expected]:
        return math.inf
    ours, theirs = ([each.chosen for answer in some for each in answer.logprobs] for some in (answers, expected))
    return float(np.abs(np.subtract(ours, theirs)).max())


def require_kernels(engine: Engine) -> None:
    if fallbacks := engine.backend.fallbacks:
        raise Failed("; ".join(f"{kernel} was replaced ({reason})" for kernel, reason in fallbacks.items()))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_memory(device: torch.device) -> None:
    """An engine sizes its cache from the free memory, so the one before it must be gone."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
