"""A disk that a test may fill."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

MIB = 1 << 20


class SmallDisk:
    """A file system in memory, which only the processes that are started with `enter` see at `path`."""

    def __init__(self, path, size):
        self.path = path
        script = f'mount -t tmpfs -o size={size},mode=777 small "$0" && echo mounted && exec cat'
        user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._holder = subprocess.Popen(["unshare", *user, "--mount", "sh", "-c", script, path], text=True, **pipes)
        if (answer := self._holder.stdout.readline()) != "mounted\n":
            pytest.skip(f"a test may not mount a file system of its own here: {answer}")
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--mount"]
        self.enter += ["--user", "--preserve-credentials"] if user else []
        self.outside = Path(f"/proc/{self._holder.pid}/root{path}")
        """Where the test itself finds it."""

    def fill(self):
        assert shutil.disk_usage(self.outside).total <= 128 * MIB
        with suppress(OSError), (self.outside / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(MIB))

    def free(self):
        return shutil.disk_usage(self.outside).free

    def close(self):
        self._holder.communicate()
