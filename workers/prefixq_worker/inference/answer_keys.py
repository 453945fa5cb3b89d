"""Names a job by all that decides its response, so that identical jobs find each other's stored answers."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version

from prefixq.protocol.errors import RequestError
from prefixq.protocol.json_text import to_json
from prefixq.store.answers import NewAnswer
from prefixq.store.claims import ClaimedJob
from prefixq.store.columns import Record
from prefixq.store.results import Result
from prefixq_worker.inference.requests import RequestBuilder


@dataclass(frozen=True)
class JobKeys:
    """An answer that ended by itself does not depend on `max_tokens`, and one that was cut off does."""

    any_length: bytes
    """Of the request without its `max_tokens`."""
    exact: bytes
    """With the `max_tokens` that each prompt really gets, from the request or from the worker's default."""
    max_tokens: int
    """The least of those."""

    def choose(self, found: Mapping[bytes, Record]) -> Record | None:
        """Return the one of these stored answers that the job would get if it ran."""
        for key in (self.any_length, self.exact):
            if key in found and found[key].least_max_tokens <= self.max_tokens:
                return found[key]
        return None

    def new_answer(self, tenant: str, result: Result) -> NewAnswer:
        """Return the job's result as it is to be stored."""
        if result.ended_within is not None and result.ended_within <= self.max_tokens:
            return NewAnswer(self.any_length, tenant, result.ended_within, result)
        return NewAnswer(self.exact, tenant, self.max_tokens, result)


class AnswerKeys:
    """Gives the keys of one worker's jobs. It belongs to one thread, and so does its `RequestBuilder`."""

    def __init__(self, model_fingerprint: str, numerics: str, requests: RequestBuilder) -> None:
        self.numerics = numerics
        # Another version may write a response, or enforce a format, in another way.
        self._worker = [model_fingerprint, numerics, version("prefixq"), version("llguidance")]
        self._requests = requests

    def of(self, jobs: Iterable[ClaimedJob]) -> dict[ClaimedJob, JobKeys]:
        """Return the keys of those of these jobs that may reuse answers, and that are not too long for this worker."""
        keys = {}
        for job in jobs:
            if job.options.reuses_answers and (limits := self._max_tokens(job)):
                options = job.options.model_dump(exclude_defaults=True, exclude={"max_tokens"})
                digest = hashlib.sha256(to_json([*self._worker, job.tenant, job.endpoint.url, options]).encode())
                digest.update(job.tokens.data)
                any_length = digest.digest()
                exact = hashlib.sha256(any_length + to_json(limits).encode()).digest()
                keys[job] = JobKeys(any_length, exact, min(limits))
        return keys

    def _max_tokens(self, job: ClaimedJob) -> list[int]:
        """Return each prompt's, or nothing for a job that is to fail."""
        try:
            requests = self._requests.build(job.endpoint, job.options, job.tokens, job.tenant)
        except RequestError:
            return []
        return [request.max_tokens for request in requests]
