"""One timed run of a workload on prefixq, in a fresh, warmed-up process, and what the peers' runs have in common."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.process import Server, started

Json = dict[str, Any]

# Pages in the weights and starts the thread pools. It shares no token with any workload.
WARM_UP = {"model": "default", "prompt": "Warm up. " * 40, "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Run:
    seconds: float
    prefill_tokens: int
    generated_tokens: int
    peak_bytes: tuple[int, ...] = ()
    """Of prefixq's server, then of the processes that it started."""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.prefill_tokens:,} prefilled, {self.generated_tokens:,} generated"


@contextmanager
def prefixq_serving(model: Path, threads: int, folder: Path, *options: str) -> Iterator[httpx.Client]:
    with started_prefixq(model, threads, folder, *options) as server:
        yield server.client


@contextmanager
def started_prefixq(
    model: Path, threads: int, folder: Path, *options: str, checkout: Path | None = None
) -> Iterator[Server]:
    """A server that has answered once. With a `checkout`, it runs that source instead of the installed one."""
    source = {"PYTHONPATH": f"{checkout / 'app'}:{checkout / 'workers'}"} if checkout else {}
    command = [sys.executable, "-m", "prefixq", "serve", "--model", f"default={model}"]
    command += ["--threads", str(threads), "--data-dir", str(folder), *options]
    with started(command, "/readyz", folder / "log", os.environ | source) as server:
        server.client.post("/v1/completions", json=WARM_UP).raise_for_status()
        yield server


def metric(client: httpx.Client, name: str, label_value: str) -> float:
    samples = (
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and label_value in sample.labels.values())


def run_prefixq(model: Path, threads: int, lines: list[Json], *options: str, one_at_a_time: bool = False) -> Run:
    with tempfile.TemporaryDirectory() as folder, started_prefixq(model, threads, Path(folder), *options) as server:
        bodies = [line["body"] for line in lines]
        run = run_requests(server.client, bodies, 1) if one_at_a_time else run_batch(server.client, lines)
        return replace(run, peak_bytes=tuple(server.peak_bytes()))


def run_batch(client: httpx.Client, lines: list[Json]) -> Run:
    """Time from the start of the upload to the end of the download, with the lines in their shuffled order."""
    content = "".join(json.dumps(line) + "\n" for line in lines)
    start = time.perf_counter()
    file = client.post("/v1/files", files={"file": ("in.jsonl", content)}, data={"purpose": "batch"}).json()
    request = {"input_file_id": file["id"], "endpoint": lines[0]["url"], "completion_window": "24h"}
    batch = client.post("/v1/batches", json=request).json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        is_ending = batch["request_counts"]["completed"] > len(lines) / 2
        time.sleep(0.05 if is_ending else 0.2)  # Each poll takes a core from the worker for a moment.
        batch = client.get(f"/v1/batches/{batch['id']}").json()
    if batch["request_counts"]["completed"] != len(lines):
        raise SystemExit(f"prefixq did not complete the batch: {batch}")
    client.get(f"/v1/files/{batch['output_file_id']}/content").raise_for_status()
    seconds, usage = time.perf_counter() - start, batch["usage"]
    return Run(seconds, usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"])


def run_requests(client: httpx.Client, bodies: list[Json], at_once: int) -> Run:
    return run_queues(client, [[body] for body in bodies], at_once, None)


def run_queues(client: httpx.Client, queues: list[list[Json]], at_once: int, timeout: float | None) -> Run:
    """Each request of a queue is sent after the last one's answer. Raises TimeoutError after `timeout` seconds."""

    def send(body: Json) -> Json:
        if (response := client.post("/v1/chat/completions", json=body)).is_error:
            raise SystemExit(f"{response.url} failed: {response.text}")
        return dict(response.json())

    pool = ThreadPoolExecutor(at_once)
    try:
        start = time.perf_counter()
        by_queue = list(pool.map(lambda queue: list(map(send, queue)), queues, timeout=timeout))
        seconds = time.perf_counter() - start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    answers = list(chain.from_iterable(by_queue))
    bodies = chain.from_iterable(queues)
    return Run(seconds, sum(map(_prefilled, answers)), sum(map(_generated, answers, bodies)))


def _prefilled(answer: Json) -> int:
    if "timings" in answer:
        return int(answer["timings"]["prompt_n"])
    usage = answer["usage"]
    return int(usage["prompt_tokens"] - ((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0))


def _generated(answer: Json, body: Json) -> int:
    """With `n`, llama-server reports the usage of the first choice alone."""
    tokens: int = answer["usage"]["completion_tokens"]
    if tokens == body["max_tokens"] and body.get("n", 1) > 1:
        return tokens * sum(choice["finish_reason"] == "length" for choice in answer["choices"])
    return tokens
