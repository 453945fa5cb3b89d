"""The jobs that a worker's engine has, from their claim to their result."""

import logging
from collections import Counter
from collections.abc import Iterable

from prefixq.protocol.errors import RequestError
from prefixq.store.claims import Claim, ClaimedJob
from prefixq.store.results import Result
from prefixq_engine.engine import Engine
from prefixq_engine.errors import PromptError
from prefixq_engine.request import Completion, Failure, Request
from prefixq_worker.inference.metrics import WorkerMetrics
from prefixq_worker.inference.requests import RequestBuilder
from prefixq_worker.inference.responses import ResultBuilder

log = logging.getLogger(__name__)

LEAST_LOGGED_MISS = 16
"""Smaller cache misses are the price of not taking a snapshot at every chance match, and are not logged."""


class JobProgress:
    """A job's requests, one for each prompt, and those of their answers that have ended."""

    def __init__(self, job: ClaimedJob, requests: list[Request]) -> None:
        self.job = job
        self.requests = requests
        self._completions: dict[tuple[int, int], Completion] = {}
        """By the index of the prompt and the index of the answer."""

    def add(self, prompt_index: int, completion: Completion) -> None:
        self._completions[prompt_index, completion.index] = completion

    @property
    def is_complete(self) -> bool:
        return len(self._completions) == self.job.options.answer_count

    def ended_answers(self) -> list[tuple[Request, Completion]]:
        return [(self.requests[prompt_index], each) for (prompt_index, _), each in self._completions.items()]

    def completions_by_prompt(self) -> list[list[Completion]]:
        """Return each request's answers in order. The job must be complete."""
        return [
            [self._completions[prompt_index, index] for index in range(request.n)]
            for prompt_index, request in enumerate(self.requests)
        ]


class EngineJobs:
    """Submits and cancels the engine's requests job by job, and gathers their answers into results.

    The engine has unfinished requests for exactly the jobs that are here. Only the engine's thread may use it.
    """

    def __init__(
        self, engine: Engine, requests: RequestBuilder, results: ResultBuilder, metrics: WorkerMetrics
    ) -> None:
        self._engine = engine
        self._request_builder = requests
        self._result_builder = results
        self._metrics = metrics
        self._by_job_pk: dict[int, JobProgress] = {}
        self._by_request_key: dict[int, tuple[JobProgress, int]] = {}
        """Each request's job, and the index of its prompt in that job."""

    def __len__(self) -> int:
        return len(self._by_job_pk)

    def pks(self) -> frozenset[int]:
        return frozenset(self._by_job_pk)

    def jobs(self) -> tuple[ClaimedJob, ...]:
        return tuple(progress.job for progress in self._by_job_pk.values())

    def waiting(self) -> tuple[ClaimedJob, ...]:
        """Return the job of each answer that waits for its turn."""
        return tuple(map(self._job_of, self._engine.waiting_requests()))

    def submit(self, claim: Claim) -> list[tuple[ClaimedJob, Result]]:
        """Give a claim to the engine. Returns the failed results of those of its jobs that cannot run here."""
        accepted: list[Request] = []
        refused = []
        for job in claim.jobs:
            try:
                requests = self._request_builder.build(job.endpoint, job.options, job.tokens, job.tenant, job.priority)
                self._engine.check(requests[0])  # A job's requests have one grammar.
            except PromptError as error:
                refused.append((job, Result.failed(RequestError(str(error), code=error.code))))
            except RequestError as error:
                refused.append((job, Result.failed(error)))
            else:
                self._add(JobProgress(job, requests))
                accepted += requests
        queued_prompts = [(relative.salt or "", relative.first_prompt) for relative in claim.relatives]
        self._engine.submit(accepted, queued_prompts)
        return refused

    def collect(self, outcomes: Iterable[Completion | Failure]) -> list[tuple[ClaimedJob, Result]]:
        """Return the results of the jobs that a step has ended. A job ends with its last answer or first failure."""
        ended = []
        for outcome in outcomes:
            if outcome.request_key not in self._by_request_key:  # Its job has failed earlier in this step.
                continue
            progress, prompt_index = self._by_request_key[outcome.request_key]
            if isinstance(outcome, Failure):
                self.cancel([progress.job.pk])
                ended.append((progress.job, _failed(outcome)))
                continue
            progress.add(prompt_index, outcome)
            if progress.is_complete:
                ended.append((progress.job, self._complete(progress)))
        return ended

    def cancel(self, job_pks: Iterable[int]) -> None:
        """Take these jobs out of the engine without results, and count their work as discarded. Skips unknown ones."""
        request_keys = []
        for pk in self._by_job_pk.keys() & job_pks:
            progress = self._remove(pk)
            request_keys += [request.key for request in progress.requests]
            for request, completion in progress.ended_answers():
                self._engine.discard(request, completion)
        if request_keys:
            self._engine.cancel_requests(request_keys)

    def _job_of(self, request_key: int) -> ClaimedJob:
        progress, _ = self._by_request_key[request_key]
        return progress.job

    def _add(self, progress: JobProgress) -> None:
        self._by_job_pk[progress.job.pk] = progress
        for prompt_index, request in enumerate(progress.requests):
            self._by_request_key[request.key] = (progress, prompt_index)

    def _remove(self, job_pk: int) -> JobProgress:
        progress = self._by_job_pk.pop(job_pk)
        for request in progress.requests:
            del self._by_request_key[request.key]
        return progress

    def _complete(self, progress: JobProgress) -> Result:
        job = progress.job
        completions = [completion for _, completion in progress.ended_answers()]
        recomputed: Counter[str] = Counter()
        for completion in completions:
            recomputed += Counter(completion.missed)
        started_at = min(completion.started_at for completion in completions)
        self._metrics.count_job(submitted_at=job.submitted_at, started_at=started_at, recomputed=recomputed)
        if recomputed.total() >= LEAST_LOGGED_MISS:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in recomputed.items())
            fields = {"job": job.id, "batch": job.batch_id, "recomputed": dict(recomputed)}
            log.info("%s computed tokens again: %s", job.id, reasons, extra={"fields": fields})
        result = self._result_builder.build(job, progress.requests, progress.completions_by_prompt())
        self._remove(job.pk)  # Only now, so that an error above is blamed on this job too.
        return result


def is_model_error(outcome: Completion | Failure) -> bool:
    """Return whether this is a failure for which the model or the device is at fault, and not the request."""
    return isinstance(outcome, Failure) and outcome.code == "model_error"


def _failed(failure: Failure) -> Result:
    status = 500 if is_model_error(failure) else 400
    return Result.failed(RequestError(failure.message, code=failure.code, status=status))
