"""A new engine starts from another's checkpoint, and answers as that one does from its memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from benchmarks.gpu_check.models import prompt_tree, small_engine
from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import SAME_STATE_ERROR, largest_error, require_kernels, run
from prefixq_engine.checkpoints.store import Content, Part
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile

STATE_KINDS = {"full": "qwen3", "window": "cohere2", "recurrent": "qwen35"}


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
        f"Checkpoints on {device}, in the default precision. The tokens must be the same, and their logprobs within "
        f"{SAME_STATE_ERROR}.",
        *("state", "architecture", "restored tokens", "largest error"),
    )
    forks = prompt_tree(length)[:2]
    later = [replace(forks[0], prompt=as_tokens([*forks[0].prompt[:length], *range(1000, 1004)]))]
    for kind, name in STATE_KINDS.items():
        if name not in files:
            continue
        with report.attempt(f"{kind} checkpoint"):
            report.time_left()
            store, first, second = MemoryStore(), small_engine(files[name], device), small_engine(files[name], device)
            for engine in (first, second):
                engine.use_store(store, name, least_tokens=32)
                assert engine.checkpoints is not None
                engine.checkpoints.skip_nothing()
            run(first, forks, report)
            first.flush()
            (expected,), (answer,) = (run(engine, later, report).answers for engine in (first, second))
            require_kernels(second)
            error = largest_error([answer], [expected])
            row(kind, name, answer.restored_tokens, f"{error:.1e}")
            if not answer.restored_tokens:
                raise Failed("nothing was restored")
            if not error <= SAME_STATE_ERROR:
                raise Failed("the answer from the checkpoint differs")
