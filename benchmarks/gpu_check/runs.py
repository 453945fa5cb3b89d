"""Driving an engine, against the deadline."""

import gc
import time
from dataclasses import dataclass, field

import torch

from benchmarks.gpu_check.report import Failed, Report
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Failure, Request


@dataclass
class Run:
    answers: list[Completion] = field(default_factory=list)
    """In the order of their keys."""
    steps: list[tuple[float, int, int]] = field(default_factory=list)
    """Each step's seconds, rows, and decoded rows."""
    seconds: float = 0.0


def run(engine: Engine, requests: list[Request], report: Report) -> Run:
    """A step that samples waits for the device, and the last one always does."""
    result, start = Run(), time.perf_counter()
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
    result.answers.sort(key=lambda answer: answer.key)
    return result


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
