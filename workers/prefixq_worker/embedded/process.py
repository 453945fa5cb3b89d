"""Starts the embedded worker's process. This file imports little, so a command can do that before all else."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import Self

# Imports make little garbage, and looking for it slows them. `main` turns the collector on again.
PROGRAM = "import gc; gc.disable(); from prefixq_worker.embedded.child import main; main()"
# -P: a file in the user's folder must not shadow a module.
COMMAND = (sys.executable, "-P", "-c", PROGRAM)
SHORT_SPINS = {"GOMP_SPINCOUNT": "10000"}
"""By default OpenMP's threads spin for milliseconds, and steps crawl whenever another process takes a core."""


class WorkerProcess:
    """It imports torch at once, and then waits for its `ChildSettings`. The end of a `with` block kills it."""

    def __init__(self) -> None:
        self.requests, child_requests = Pipe()
        self.events, child_events = Pipe()
        self._hints, child_hints = socket.socketpair()
        self._hints.setblocking(False)
        descriptors = (child_requests.fileno(), child_events.fileno(), child_hints.fileno())
        with child_requests, child_events, child_hints:
            # In its own process group, Ctrl-C reaches only the parent, which then stops it in good order.
            self.popen = subprocess.Popen(
                [*COMMAND, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
                env=SHORT_SPINS | os.environ,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.popen.kill()
        self.popen.wait()
        self.close()

    def hint_at_jobs(self) -> None:
        """Say that jobs may have been queued. It never waits, even for a process that is frozen or has ended."""
        with suppress(OSError):
            self._hints.send(b"!")

    def close(self) -> None:
        """Close the sockets."""
        self.requests.close()
        self.events.close()
        self._hints.close()
