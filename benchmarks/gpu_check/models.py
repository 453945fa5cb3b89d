"""Whole models on the device against float32 on the CPU. Building an engine compares its kernels with their twins."""

import gc
from dataclasses import replace

import numpy as np

from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import require_kernels, run
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request
from prefixq_engine.settings import EngineSettings
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile

CACHE_MEMORY = 128 << 20
FLOAT32_ERROR = 2e-3
MEAN_ERROR, MEAN_ERROR_WITH_EXPERTS = 0.06, 0.15
"""The logits have a deviation of one, so a model that is simply wrong is off by about one. Rounding may change
which experts a token gets."""
FORMS = (("float32", False), ("auto", False), ("auto", True))
"""The dtype, and whether weights are expanded."""


def small_settings(device: str, dtype: str = "auto", expand: bool = False) -> EngineSettings:
    return EngineSettings(CACHE_MEMORY, dtype=dtype, device=device, expand_weights=expand)


def small_engine(file: GGUFFile, device: str, dtype: str = "auto", expand: bool = False) -> Engine:
    if device != "cpu":  # An earlier engine's memory comes back only now.
        gc.collect()
    return Engine(file, small_settings(device, dtype, expand))


def prompt_tree(length: int) -> list[Request]:
    """Forks in the middle and at the end, a strict prefix, and one token alone."""
    random = np.random.default_rng(0)
    trunk, first, second = (random.integers(2, 1000, size).tolist() for size in (length, 21, 5))
    prompts = [trunk + first, trunk + second, trunk[: length // 2] + first, trunk, first[:1]]
    return [Request(key, as_tokens(each), 10 + key, ignore_eos=True, logprobs=0) for key, each in enumerate(prompts)]


def check_models(files: dict[str, GGUFFile], device: str, length: int, report: Report) -> None:
    table(
        f"Logprob errors against float32 on the CPU. No kernel may be replaced. float32 must be within {FLOAT32_ERROR} "
        f"and choose the same tokens, ties aside. The default precision must be within {MEAN_ERROR} on average, "
        f"or {MEAN_ERROR_WITH_EXPERTS} with experts.",
        *(
            "architecture",
            "float32, largest",
            "quantised, prompt",
            "quantised, answers",
            "expanded, prompt",
            "expanded, answers",
        ),
    )
    for name, file in files.items():
        with report.attempt(name):
            report.time_left()
            reference = small_engine(file, "cpu", "float32")
            engines = (small_engine(file, device, *form) for form in FORMS)
            *exact, regrets = _errors(next(engines), reference, length, report)
            rounded = [errors for engine in engines for errors in _errors(engine, reference, length, report)[:2]]
            largest, means = np.concatenate(exact).max(), np.array([errors.mean() for errors in rounded])
            row(name, f"{largest:.1e}", *(f"{mean:.4f}" for mean in means))
            if not regrets.max() <= FLOAT32_ERROR:
                raise Failed("float32 chose other tokens than the CPU")
            bound = MEAN_ERROR_WITH_EXPERTS if file.get("expert_count") else MEAN_ERROR
            if not (largest <= FLOAT32_ERROR and means.max() <= bound):  # Written so that NaN fails.
                raise Failed("the logprobs are too far from the CPU's")


def _errors(engine: Engine, reference: Engine, length: int, report: Report) -> list[np.ndarray]:
    """Of a prompt's logprobs, of the answers' logprobs, and how far each chosen token is behind the reference's."""
    requests = prompt_tree(length)
    answers = run(engine, requests, report).answers
    (scored,) = run(engine, [replace(requests[0], max_tokens=0, score_prompt=True)], report).answers
    require_kernels(engine)
    wholes = [
        Request(request.key, as_tokens([*request.prompt, *answer.tokens]), 0, logprobs=1, score_prompt=True)
        for request, answer in zip(requests, answers, strict=True)
    ]
    expected = [each.prompt_logprobs for each in run(reference, wholes, report).answers]
    prompt = zip(scored.prompt_logprobs, expected[0][: len(requests[0].prompt) - 1], strict=True)
    decoded = [
        pair
        for answer, whole in zip(answers, expected, strict=True)
        for pair in zip(answer.logprobs, whole[-len(answer.tokens) :], strict=True)
    ]
    errors = [np.abs([ours.chosen - theirs.chosen for ours, theirs in pairs]) for pairs in (prompt, decoded)]
    return [*errors, np.array([theirs.top[0][1] - theirs.chosen for _, theirs in decoded])]
