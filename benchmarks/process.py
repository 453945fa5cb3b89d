"""Start a server on a free loopback port, wait until it answers, and stop it afterwards."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

START_SECONDS, STOP_SECONDS = 600, 120


@dataclass(frozen=True)
class Server:
    client: httpx.Client
    pid: int
    """It leads a process group of its own."""

    def pause(self) -> None:
        os.killpg(self.pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.killpg(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        os.killpg(self.pid, signal.SIGKILL)

    def peak_bytes(self) -> list[int]:
        """The VmHWM of the server, then of each of its descendants. Empty where there is no /proc."""
        statuses = {}
        for path in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                rows = (row.partition(":") for row in path.read_text(errors="replace").splitlines())
                statuses[int(path.parent.name)] = {name: value for name, _, value in rows}
        family = [self.pid] if self.pid in statuses else []
        for parent in family:
            family += [pid for pid, status in statuses.items() if int(status["PPid"]) == parent]
        return [int(statuses[pid].get("VmHWM", "0").split()[0]) * 1024 for pid in family]


def connect(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=3600, trust_env=False, limits=httpx.Limits(max_connections=None))


@contextmanager
def serving(command: list[str], ready_path: str, log: Path) -> Iterator[httpx.Client]:
    with started(command, ready_path, log) as server:
        yield server.client


@contextmanager
def started(
    command: list[str], ready_path: str, log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--port", str(port)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, process_group=0
        )
    try:
        with connect(f"http://127.0.0.1:{port}") as client:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(client, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield Server(client, process.pid)
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGCONT)
            process.terminate()
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False
