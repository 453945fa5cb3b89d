"""One timed run of a workload on prefixq or on llama-server, each in a fresh, warmed-up process."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.process import serving

Json = dict[str, Any]

# Pages in the weights and starts the thread pools. It shares no token with any workload.
WARM_UP = {"model": "default", "prompt": "Warm up. " * 40, "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Run:
    seconds: float
    prefill_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class PeerSettings:
    slots: int
    flags: str
    merge: bool = False
    """Send requests with identical prompts as one request with `n`."""

    def __str__(self) -> str:
        return f"-np {self.slots} {self.flags}" + (", merged with n" if self.merge else "")


@contextmanager
def prefixq_serving(model: Path, threads: int, folder: Path, *options: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "prefixq", "serve", "--model", f"default={model}"]
    command += ["--threads", str(threads), "--data-dir", str(folder), *options]
    with serving(command, "/readyz", folder / "log") as client:
        client.post("/v1/completions", json=WARM_UP).raise_for_status()
        yield client


def metric(client: httpx.Client, name: str, label_value: str) -> float:
    samples = (
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and label_value in sample.labels.values())


def run_prefixq(model: Path, threads: int, lines: list[Json]) -> Run:
    with tempfile.TemporaryDirectory() as folder, prefixq_serving(model, threads, Path(folder)) as client:
        return run_batch(client, lines)


def run_batch(client: httpx.Client, lines: list[Json]) -> Run:
    """Time from the start of the upload to the end of the download, with the lines in their shuffled order."""
    content = "".join(json.dumps(line) + "\n" for line in lines)
    start = time.perf_counter()
    file = client.post("/v1/files", files={"file": ("in.jsonl", content)}, data={"purpose": "batch"}).json()
    request = {"input_file_id": file["id"], "endpoint": lines[0]["url"], "completion_window": "24h"}
    batch = client.post("/v1/batches", json=request).json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        time.sleep(0.2)
        batch = client.get(f"/v1/batches/{batch['id']}").json()
    if batch["request_counts"]["completed"] != len(lines):
        raise SystemExit(f"prefixq did not complete the batch: {batch}")
    client.get(f"/v1/files/{batch['output_file_id']}/content").raise_for_status()
    seconds, usage = time.perf_counter() - start, batch["usage"]
    return Run(seconds, usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"])


def run_llama_server(
    binary: Path, model: Path, threads: int, lines: list[Json], settings: PeerSettings
) -> tuple[Run, str]:
    """Time the requests, sorted so that shared prefixes are neighbours. Also returns the `system_info` line."""
    bodies = sorted((line["body"] for line in lines), key=lambda body: json.dumps(body["messages"]))
    if settings.merge:
        groups = [list(group) for _, group in groupby(bodies, key=lambda body: body["messages"])]
        bodies = [{**group[0], "n": len(group)} for group in groups]
    context = 8192 if "-kvu" in settings.flags else max(4096, 2048 * settings.slots)
    command = [str(binary), "-m", str(model), "-t", str(threads), "-c", str(context), "-np", str(settings.slots)]
    command += [*settings.flags.split(), "--host", "127.0.0.1", "-lv", "4"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with serving(command, "/health", log) as client:

            def send(body: Json) -> Json:
                if (response := client.post("/v1/chat/completions", json=body)).is_error:
                    raise SystemExit(f"llama-server failed: {response.text}")
                return dict(response.json()["timings"])

            client.post("/v1/completions", json=WARM_UP).raise_for_status()
            start = time.perf_counter()
            with ThreadPoolExecutor(1 if settings.merge else settings.slots) as pool:
                timings = list(pool.map(send, bodies))
            seconds = time.perf_counter() - start
        # A merged request reports the timings of its first choice, which is the one that prefills.
        prefilled = sum(timing["prompt_n"] for timing in timings)
        generated = sum(timing["predicted_n"] * body.get("n", 1) for timing, body in zip(timings, bodies, strict=True))
        rows = log.read_text(errors="replace").splitlines()
    system_info = next((row[row.index("system_info") :] for row in rows if "system_info" in row), "not logged")
    return Run(seconds, prefilled, generated), system_info
