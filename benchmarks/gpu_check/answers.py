"""Checks the answers of timed runs, which no CPU could compute again in time."""

import json
import logging
import re
from copy import copy
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import run
from benchmarks.workloads import TICKET_SCHEMA, WHAT
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Request
from prefixq_engine.settings import EngineSettings
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile

SAMPLED_ANSWERS = 3
"""Of each workload."""
CACHE_MEMORY = 4 << 30
MEAN_ERRORS = {"qwen3": 0.1, "qwen35": 0.25, "qwen35moe": 0.4}
"""By architecture. Each lies between the error of rounding and that of a wrong prefix: see docs/gpu-check.md."""


class Answered(NamedTuple):
    request: Request
    answer: Completion


def with_sample(requests: list[Request]) -> list[Request]:
    """The same requests, of which a few ask for logprobs. Only those are scored again."""
    sampled = set(np.linspace(0, len(requests) - 1, SAMPLED_ANSWERS).astype(int).tolist())
    return [replace(each, logprobs=0) if index in sampled else each for index, each in enumerate(requests)]


def check_forms(answered: list[Answered]) -> None:
    """Raises Failed unless each answer has the length that was asked for, or follows the tickets' schema."""
    for request, answer in answered:
        if request.grammar is None and len(answer.tokens) != request.max_tokens:
            raise Failed(f"answer {answer.key} has {len(answer.tokens)} tokens instead of {request.max_tokens}")
        if request.grammar and not _is_ticket(answer):
            raise Failed(f"answer {answer.key} does not follow its schema: {answer.text[:200]!r}")


def reference_engine(file: GGUFFile, gpu: Gpu | None, cache_memory: int | None) -> Engine:
    """Plain torch: on a GPU, every kernel fails its check and is replaced by its twin, and so there are no graphs."""
    settings = EngineSettings(cache_memory or CACHE_MEMORY, reuse=False, expand_weights=False)
    if gpu is None:
        return Engine(file, replace(settings, dtype="float32", device="cpu"))
    from prefixq_engine.backends.cuda.loading import load_cuda_backend  # Only a GPU needs Triton.

    def refuse(*arguments: object, **constants: object) -> NoReturn:
        raise RuntimeError("the reference launches no kernel")

    without_kernels = copy(gpu)
    without_kernels.launch = refuse  # type: ignore[method-assign]
    logging.disable(logging.WARNING)
    try:
        return Engine(file, settings, backend=load_cuda_backend([without_kernels], file, settings))
    finally:
        logging.disable(logging.NOTSET)


def check_answers(
    name: str, reference: Engine, samples: dict[str, list[Answered]], bound: float, report: Report
) -> None:
    """`samples` has, by workload, the answers with logprobs. `bound` is one of MEAN_ERRORS."""
    table(
        f"{name}: answers of the timed runs, scored again in plain torch, with no kernel, graph or shared prefix. "
        f"On average, the logprobs must be within {bound}, and greedy tokens as close to the likeliest.",
        *("answers of", "tokens", "logprob error", "behind the likeliest"),
    )
    for workload, sample in samples.items():
        with report.attempt(f"{name} answers of {workload}"):
            errors, regrets = _errors(reference, sample, report)
            request = sample[0].request
            takes_likeliest = request.sampling.temperature == 0 and request.grammar is None
            row(
                f"`{workload}`", len(errors), f"{errors.mean():.4f}", f"{regrets.mean():.4f}" if takes_likeliest else ""
            )
            if not errors.mean() <= bound:  # Written so that NaN fails.
                raise Failed("the logprobs are too far from plain torch's")
            if takes_likeliest and not regrets.mean() <= bound:
                raise Failed("greedy decoding chose unlikely tokens")


def _errors(reference: Engine, sample: list[Answered], report: Report) -> tuple[np.ndarray, np.ndarray]:
    """For each token: the error of its logprob, and how far it is behind the reference's likeliest."""
    wholes = [
        Request(key, as_tokens([*request.prompt, *answer.tokens]), 0, logprobs=1, score_prompt=True)
        for key, (request, answer) in enumerate(sample)
    ]
    errors = []
    regrets = []
    for (_, answer), scored in zip(sample, run(reference, wholes, report).answers, strict=True):
        for ours, theirs in zip(answer.logprobs, scored.prompt_logprobs[-len(answer.tokens) :], strict=True):
            errors.append(abs(ours.chosen - theirs.chosen))
            regrets.append(theirs.top[0][1] - theirs.chosen)
    return np.array(errors), np.array(regrets)


def _is_ticket(answer: Completion) -> bool:
    """A random model seldom ends its summary, which comes last. One that was cut off is left out."""
    text = answer.text
    if answer.finish_reason == "length":
        text = re.sub(r'("summary": ?").*', r'\1"}', text, flags=re.DOTALL)
    try:
        ticket = json.loads(text)
    except ValueError:
        return False
    return (
        isinstance(ticket, dict)
        and list(ticket) == TICKET_SCHEMA["required"]
        and ticket["item"] in WHAT
        and ticket["priority"] in range(1, 6)
        and isinstance(ticket["urgent"], bool)
        and isinstance(ticket["summary"], str)
    )
