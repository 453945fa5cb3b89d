"""The servers that prefixq is compared with, each with the settings that suit it best on each workload."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

import httpx

from benchmarks.contenders import WARM_UP, Json, Run, run_requests
from benchmarks.process import Server, serving, started
from benchmarks.workloads import WORKLOADS, say

ONE_AT_A_TIME = "one at a time"
MOST_AT_ONCE = 256

Runner = Callable[[list[Json]], Run]


class Peer(Protocol):
    name: str
    about: str
    """Its version and build, as far as it has told them."""

    def runners(self, workload: str) -> dict[str, Runner]:
        """By a description of their settings, the likeliest to be the fastest first."""


@dataclass(frozen=True)
class PeerSettings:
    slots: int
    flags: str
    merge: bool = False
    """Send requests with identical prompts as one request with `n`."""

    def __str__(self) -> str:
        return f"-np {self.slots} {self.flags}" + (", merged with n" if self.merge else "")


# With separate requests, llama-server gets reuse (one slot) or batching (many), so each workload has its own best.
ONE_SLOT = [PeerSettings(1, "-fa off"), PeerSettings(1, "-fa on")]
LLAMA_SETTINGS = {
    "classify": ONE_SLOT,
    "docqa": ONE_SLOT[::-1],
    "agent": ONE_SLOT[::-1],
    "samples": [PeerSettings(24, "-kvu -fa off", merge=True), PeerSettings(24, "-kvu -fa on", merge=True)],
    "unique": [PeerSettings(32, "-fa on"), PeerSettings(16, "-fa on"), PeerSettings(16, "-fa off")],
    ONE_AT_A_TIME: ONE_SLOT,
}
# On a hybrid model it can only go back to a checkpoint, and it takes one a micro-batch before each prompt's end.
HYBRID_SETTINGS = LLAMA_SETTINGS | {
    name: [
        PeerSettings(1, f"-fa {flash} -cms 0 -ub {micro_batch}")
        for flash, micro_batch in (("on", 32), ("on", 512), ("on", 128), ("off", 32))
    ]
    for name in WORKLOADS
    if name != "unique"
}
IK_SETTINGS = {name: [PeerSettings(8 if name == "unique" else 1, "-rtr -fa on --jinja")] for name in LLAMA_SETTINGS}


class LlamaServer:
    """Or a fork of it. Each run has a fresh process, and its requests sorted so that shared prefixes are neighbours."""

    def __init__(
        self, name: str, binary: Path, model: Path, threads: int, settings: Mapping[str, list[PeerSettings]], *more: str
    ) -> None:
        self.name, self._settings = name, settings
        self._command = [str(binary), "-m", str(model), "-t", str(threads), "--host", "127.0.0.1", *more]
        version = subprocess.run([binary, "--version"], capture_output=True, text=True)
        self.about = self._version = (version.stdout + version.stderr).strip()

    def runners(self, workload: str) -> dict[str, Runner]:
        return {str(settings): partial(self._run, settings) for settings in self._settings[workload]}

    def _run(self, settings: PeerSettings, lines: list[Json]) -> Run:
        bodies = sorted((line["body"] for line in lines), key=lambda body: json.dumps(body["messages"]))
        if settings.merge:
            groups = [list(group) for _, group in groupby(bodies, key=lambda body: body["messages"])]
            bodies = [{**group[0], "n": len(group)} for group in groups]
        context = 8192 if "-kvu" in settings.flags else max(4096, 2048 * settings.slots)
        command = [*self._command, "-c", str(context), "-np", str(settings.slots), *settings.flags.split()]
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            with serving(command, "/health", log) as client:
                client.post("/v1/completions", json=WARM_UP).raise_for_status()
                run = run_requests(client, bodies, 1 if settings.merge else settings.slots)
            self.about = f"{self._version}\n{_logged(log, 'system_info')}"
        return run


class Vllm:
    """It starts slowly, so one process serves all runs. It polls for work, and so is paused between them."""

    name = "vLLM"
    FLAGS = "--dtype float32 --enforce-eager --enable-prefix-caching --max-model-len 4096"

    def __init__(self, server: Server, about: str) -> None:
        self._server, self.about = server, about
        server.client.post("/v1/completions", json=WARM_UP).raise_for_status()
        server.pause()

    @classmethod
    @contextmanager
    def serving(cls, binary: Path, model: Path, threads: int) -> Iterator["Vllm"]:
        command = [str(binary), "serve", str(model), "--served-model-name", "default", "--host", "127.0.0.1"]
        command += [*cls.FLAGS.split(), "--enable-prompt-tokens-details"]
        cores = sorted(os.sched_getaffinity(0))[:threads]
        tuning = {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_CPU_KVCACHE_SPACE": os.environ.get("VLLM_CPU_KVCACHE_SPACE", "2"),
        }
        environment = {**os.environ, **tuning, "VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
        environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        if (openmp := binary.parent.parent / "lib" / "libiomp5.so").exists():  # vLLM asks for it, for speed.
            environment["LD_PRELOAD"] = f"{openmp.absolute()} {os.environ.get('LD_PRELOAD', '')}".strip()
            tuning["LD_PRELOAD"] = openmp.name
        with (
            tempfile.TemporaryDirectory() as folder,
            started(command, "/health", Path(folder, "log"), environment) as server,
        ):
            version = server.client.get("/version").json()["version"]
            variables = " ".join(f"{name}={value}" for name, value in tuning.items())
            yield cls(server, f"version: {version}\n{variables} {cls.FLAGS}")

    def runners(self, workload: str) -> dict[str, Runner]:
        return {"as submitted, without seeds": partial(self._run, _at_once(workload))}

    def _run(self, at_once: int, lines: list[Json]) -> Run:
        bodies = [{key: value for key, value in line["body"].items() if key != "seed"} for line in lines]
        self._server.resume()
        reset = self._server.client.post("/reset_prefix_cache").raise_for_status()
        if reset.content and not reset.json()["success"]:
            raise SystemExit("vLLM did not empty its prefix cache")
        run = run_requests(self._server.client, bodies, at_once)
        self._server.pause()
        return run


class RunningServer:
    """Any OpenAI-compatible server that honours `ignore_eos`."""

    name = "peer"

    def __init__(self, client: httpx.Client, model: str) -> None:
        self._client, self._model = client, model
        self.about = f"{model} at {client.base_url}. Its cache cannot be reset, so each round has its own prompts."
        warm_up = {"model": model, "messages": [say("user", "Warm up. " * 40)], "max_tokens": 8}
        try:
            run_requests(client, [warm_up], 1)
        except httpx.TransportError as error:
            raise SystemExit(f"{client.base_url} does not answer: {error}") from None

    def runners(self, workload: str) -> dict[str, Runner]:
        return {"as submitted": partial(self._run, _at_once(workload))}

    def _run(self, at_once: int, lines: list[Json]) -> Run:
        return run_requests(self._client, [{**line["body"], "model": self._model} for line in lines], at_once)


def _at_once(workload: str) -> int:
    return 1 if workload == ONE_AT_A_TIME else MOST_AT_ONCE


def _logged(log: Path, word: str) -> str:
    rows = log.read_text(errors="replace").splitlines()
    return next((row[row.index(word) :] for row in rows if word in row), f"{word} was not logged")
