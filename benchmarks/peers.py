"""The servers that prefixq is compared with."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import httpx

from benchmarks.contenders import WARM_UP, Json, Run, run_queues, run_requests
from benchmarks.peer_settings import PeerSettings
from benchmarks.process import Server, started
from benchmarks.workloads import ONE_AT_A_TIME, say

MOST_AT_ONCE = 256

Runner = Callable[[list[Json], float | None], Run]
"""Takes the lines of a batch, and the seconds after which it may give up with a TimeoutError."""


class Peer(Protocol):
    name: str
    about: str
    """Its version and build, as far as it has told them."""

    def runners(self, workload: str) -> dict[str, Runner]:
        """By a description of their settings, the likeliest to be the fastest first."""


class LlamaServer:
    """Or a fork of it. Each run has a fresh process."""

    def __init__(
        self, name: str, binary: Path, model: Path, threads: int, settings: Mapping[str, list[PeerSettings]], *more: str
    ) -> None:
        self.name, self._settings = name, settings
        self._command = [str(binary), "-m", str(model), "-t", str(threads), "--host", "127.0.0.1", *more]
        version = subprocess.run([binary, "--version"], capture_output=True, text=True)
        self.about = self._version = (version.stdout + version.stderr).strip()

    def runners(self, workload: str) -> dict[str, Runner]:
        return {str(settings): partial(self._run, settings) for settings in self._settings[workload]}

    def _run(self, settings: PeerSettings, lines: list[Json], timeout: float | None) -> Run:
        context = 8192 if "-kvu" in settings.flags else max(4096, 2048 * settings.slots)
        command = [*self._command, "-c", str(context), "-np", str(settings.slots), *settings.flags.split()]
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            with started(command, "/health", log) as server:
                server.client.post("/v1/completions", json=WARM_UP).raise_for_status()
                self.about = f"{self._version}\n{_logged(log, 'system_info')}"
                try:
                    return run_queues(server.client, settings.queues(lines), settings.slots, timeout)
                finally:
                    server.kill()  # It would first answer the requests that are open.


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

    def _run(self, at_once: int, lines: list[Json], timeout: float | None) -> Run:
        """It never gives up, because open requests would spoil the next run."""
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

    def _run(self, at_once: int, lines: list[Json], timeout: float | None) -> Run:
        """It never gives up, because open requests would spoil the next run."""
        return run_requests(self._client, [{**line["body"], "model": self._model} for line in lines], at_once)


def _at_once(workload: str) -> int:
    return 1 if workload == ONE_AT_A_TIME else MOST_AT_ONCE


def _logged(log: Path, word: str) -> str:
    rows = log.read_text(errors="replace").splitlines()
    return next((row[row.index(word) :] for row in rows if word in row), f"{word} was not logged")
