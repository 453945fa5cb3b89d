"""What a worker has done and has in hand, for a progress bar."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    computed_tokens: int = 0
    """Since the worker's start."""
    jobs: int = 0
    """Those in its engine."""
    tokens_left: int = 0
    """A rough estimate, for those jobs."""

    def share_done(self, ended_jobs: int, all_jobs: int) -> float:
        """Estimate how much of a batch is done, if the jobs that have not begun take as many tokens as the others."""
        if not self.computed_tokens or not all_jobs:
            return 0.0
        begun = min(1.0, (ended_jobs + self.jobs) / all_jobs)
        return begun * self.computed_tokens / (self.computed_tokens + self.tokens_left)
