"""The real `prefixq` command, run as users run it."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PREFIXQ = str(Path(sys.executable).with_name("prefixq"))
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def prefixq(*arguments, **options):
    return subprocess.run([PREFIXQ, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def line(custom_id, content="Hello", **options):
    """A chat request for a text, or a completion request for a list of tokens."""
    chat = isinstance(content, str)
    body = {"messages": [{"role": "user", "content": content}]} if chat else {"prompt": content}
    body |= {"model": "default", "max_tokens": 4, "temperature": 0, "ignore_eos": True} | options
    return {"custom_id": custom_id, "method": "POST", "url": CHAT if chat else COMPLETIONS, "body": body}


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


def parse_jsonl(text):
    return [json.loads(each) for each in text.splitlines()]


def prefilled(body):
    return body["usage"]["prompt_tokens"] - body["usage"]["prompt_tokens_details"]["cached_tokens"]


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client
    openai: openai.OpenAI
    log: Path

    def worker(self):
        return until(lambda: psutil.Process(self.process.pid).children())[0]

    def submit(self, lines, endpoint=CHAT, completion_window="24h", **options):
        content = lines if isinstance(lines, bytes) else jsonl(lines)
        file = self.openai.files.create(file=("in.jsonl", content), purpose="batch")
        return self.openai.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
        )

    def batch(self, batch):
        return self.openai.batches.retrieve(batch.id)

    def finish(self, batch):
        until(lambda: self.batch(batch).status in ("completed", "failed", "cancelled", "expired"))
        return self.batch(batch)

    def lines(self, file_id):
        return parse_jsonl(self.openai.files.content(file_id).text)

    def post_job(self, job, **options):
        return self.http.post("/v1/jobs", content=json.dumps(job), **options)

    def job(self, job_id, wait=120):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).json()

    def counter(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serve(model, data_dir, *options, launcher=()):
    log = data_dir.with_suffix(".log")
    command = [PREFIXQ, "serve", "--model", f"default={model}", "--port", "0", "--data-dir", str(data_dir), *options]
    with log.open("w") as output:
        process = subprocess.Popen([*launcher, *command, "--threads", "1"], stderr=output)
    try:
        until(lambda: "ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        url = re.search(r"http://\S+", log.read_text())[0]
        with (
            httpx.Client(base_url=url, timeout=150, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="ignored", max_retries=0) as client,
        ):
            yield Server(process, http, client, log)
    finally:
        process.terminate()
        process.wait(30)
