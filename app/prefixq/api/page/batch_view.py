"""A batch's figures, as the page shows them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from prefixq.protocol.objects import Json, batch_object
from prefixq.store import failures
from prefixq.store.columns import Record
from prefixq.store.schema import OPEN_BATCH
from prefixq.times import seconds_left


@dataclass(frozen=True)
class TokenSplit:
    """The tokens of the requests that have succeeded."""

    prompt: int
    cached: int
    restored: int
    """Those of the cached that were read from checkpoints."""
    generated: int

    @classmethod
    def of(cls, batches: Sequence[Record]) -> Self:
        return cls(
            prompt=sum(batch.prompt_tokens for batch in batches),
            cached=sum(batch.cached_tokens for batch in batches),
            restored=sum(batch.restored_tokens for batch in batches),
            generated=sum(batch.generated_tokens for batch in batches),
        )

    @property
    def prefilled(self) -> int:
        return self.prompt - self.cached

    @property
    def share_cached(self) -> float:
        return self.cached / max(1, self.prompt)


@dataclass(frozen=True)
class BatchView:
    row: Record
    name: str
    """Its file's, or its id once that file is deleted."""
    is_open: bool
    age: float
    seconds_left: int | None
    seconds_taken: float | None
    """From its submission to its end."""
    tokens: TokenSplit
    causes: list[failures.Cause]
    problems: list[list[Json]]
    """The errors of the batch itself, such as its refused lines, grouped by cause."""

    @classmethod
    def of(cls, row: Record) -> Self:
        is_open = row.status in OPEN_BATCH
        return cls(
            row=row,
            name=row.input_filename or row.id,
            is_open=is_open,
            age=row.now - row.created_at,
            seconds_left=seconds_left(batch_object(row), row.now),
            seconds_taken=None if is_open else getattr(row, f"{row.status}_at") - row.created_at,
            tokens=TokenSplit.of([row]),
            causes=failures.commonest_first(row.failure_causes),
            problems=_by_cause(row.errors or []),
        )


def _by_cause(problems: Sequence[Json]) -> list[list[Json]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[problem["code"], problem["param"]].append(problem)
    return list(groups.values())
