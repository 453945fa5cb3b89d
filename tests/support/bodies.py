"""From a request's body to its response's, through the worker's own code, without a queue."""

import json

from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.requests import Options
from prefixq.store.claims import Claim, ClaimedJob
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.dispatch.prompter import Prompter
from prefixq_worker.inference.engine_jobs import EngineJobs
from prefixq_worker.inference.metrics import WorkerMetrics
from prefixq_worker.inference.model_info import published_metadata
from prefixq_worker.inference.requests import RequestBuilder
from prefixq_worker.inference.responses import ResultBuilder
from tests.support.engines import load
from tests.support.processes import CHAT, COMPLETIONS


class Answering:
    def __init__(self, path, **settings):
        self.engine = load(path, **settings)
        self.prompter = Prompter(published_metadata(read_gguf(path)), 4096)
        requests = RequestBuilder(context_length=4096, cache_capacity=self.engine.capacity, default_max_tokens=200)
        results = ResultBuilder(self.engine.tokenizer, model_name="m", model_fingerprint="f")
        self._jobs = EngineJobs(self.engine, requests, results, WorkerMetrics("m", self.engine))

    def chat(self, content, **options):
        return self._answer(CHAT, {"messages": [{"role": "user", "content": content}]} | options)

    def complete(self, prompt, **options):
        return self._answer(COMPLETIONS, {"prompt": prompt} | options)

    def respond(self, given, **options):
        return self._answer("/v1/responses", {"input": given} | options)

    def decide(self, given, questions, **options):
        return self._answer("/v1/decisions", {"input": given, "questions": questions} | options)

    def embed(self, given, **options):
        return self._answer("/v1/embeddings", {"input": given} | options)

    def _answer(self, url, body):
        greedy = {"temperature": 0} if ENDPOINTS[url].writes_text else {}
        options, tokens = self.prompter.read(url, greedy | body, 0)
        stored = json.loads(json.dumps(options.model_dump(exclude_defaults=True)))
        job = ClaimedJob(
            pk=1,
            id="job_1",
            batch_id=None,
            lease_pk=1,
            tenant="",
            priority=0,
            endpoint=ENDPOINTS[url],
            options=Options(**stored),
            tokens=tokens,
            size=tokens.nbytes,
            suspect=False,
            submitted_at=0,
        )
        ended = self._jobs.submit(Claim((job,)))
        while not ended:
            ended = self._jobs.collect(self.engine.step())
        _, self.result = ended[0]
        ENDPOINTS[url].response_shape.model_validate(self.result.response)
        return self.result.response
