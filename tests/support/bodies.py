"""From a request's body to its response's, through the worker's own code, without a queue."""

import json
from types import SimpleNamespace

from prefixq.protocol import schemas
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.requests import Options
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.dispatch.prompter import Prompter
from prefixq_worker.inference.requests import Requests
from prefixq_worker.inference.responses import answered
from tests.support.engines import load
from tests.support.processes import CHAT, COMPLETIONS


class Answering:
    def __init__(self, path):
        self.engine, self.prompter = load(path), Prompter(read_gguf(path).metadata, 4096)

    def chat(self, content, **options):
        body = self._answer(CHAT, {"messages": [{"role": "user", "content": content}]} | options)
        return schemas.ChatCompletion.model_validate(body) and body

    def complete(self, prompt, **options):
        body = self._answer(COMPLETIONS, {"prompt": prompt} | options)
        return schemas.TextCompletion.model_validate(body) and body

    def _answer(self, url, body):
        options, tokens = self.prompter.read(url, {"temperature": 0} | body, 0)
        stored = json.loads(json.dumps(options.model_dump(exclude_defaults=True)))
        requests = Requests([LengthLimit.of_context(4096)], 200).of_job(1, url, Options(**stored), tokens, "")
        self.engine.submit(requests)
        done = {}
        while len(self.engine):
            done |= {outcome.key: outcome for outcome in self.engine.step()}
        model, job = SimpleNamespace(name="m", fingerprint="f"), SimpleNamespace(id="job_1", url=url, options=stored)
        self.result = answered(model, self.engine.tokenizer, job, requests, done)
        return self.result.response
