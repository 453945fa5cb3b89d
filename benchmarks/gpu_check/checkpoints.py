"""A new engine starts from another's checkpoint, and answers as that one does from its memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.gpu_check.models import prompt_tree, small_engine
from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import require_kernels, run
from prefixq_engine.checkpoints.store import Content, Part
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile

STATE_KINDS = {"full": "qwen3", "window": "cohere2", "recurrent": "qwen35"}
ERROR = 0.02
"""Both engines compute the same rows from the same state, so only the order of sums may differ."""


class MemoryStore:
    def __init__(self) -> None:
        self._parts: dict[Part, bytes] = {}

    def find(self, keys: Collection[str]) -> list[Part]:
        return [part for part in list(self._parts) if (part.parent if part.resumes else part.key) in keys]

    def touch(self, keys: Collection[str]) -> None:
        pass

    def read(self, part: Part) -> bytes:
        return self._parts[part]

    def reject(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._parts.pop(part, None)

    def write(self, sizes: dict[Part, int], content: Callable[[Part], Content]) -> None:
        self._parts |= {part: b"".join(content(part)) for part in sizes if part not in self._parts}


def check_checkpoints(files: dict[str, GGUFFile], device: str, length: int, report: Report) -> None:
    table(
        f"Checkpoints, in the default precision. The tokens must be the same, and their logprobs within {ERROR}.",
        *("state", "architecture", "restored tokens", "largest error"),
    )
    forks = prompt_tree(length)[:2]
    later = [replace(forks[0], prompt=as_tokens([*forks[0].prompt[:length], *range(1000, 1004)]))]
    for kind, name in STATE_KINDS.items():
        if name not in files:
            continue
        with report.attempt(f"{kind} checkpoint"):
            report.time_left(0.6)
            store, first, second = MemoryStore(), small_engine(files[name], device), small_engine(files[name], device)
            for engine in (first, second):
                engine.use_store(store, name, least_tokens=32)
            run(first, forks, report)
            first.flush()
            (expected,), (answer,) = (run(engine, later, report).answers for engine in (first, second))
            require_kernels(second)
            error = np.abs([a.chosen - b.chosen for a, b in zip(answer.logprobs, expected.logprobs, strict=True)]).max()
            row(kind, name, answer.restored_tokens, f"{error:.1e}")
            if not answer.restored_tokens:
                raise Failed("nothing was restored")
            if not (answer.tokens == expected.tokens and error <= ERROR):
                raise Failed("the answer from the checkpoint differs")
