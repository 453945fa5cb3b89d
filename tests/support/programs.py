"""Finds the servers and tools that tests run. Those that are missing are installed from conda-forge into .tools/."""

import asyncio
import fcntl
import os
import shutil
from functools import cache
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"
PACKAGES = {
    "initdb": "postgresql",
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "rclone": "rclone",
    "openssl": "openssl",
    "prometheus": "prometheus",
    "docker-compose": "docker-compose",
}


@cache
def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    unpacked = sorted(TOOLS.glob(f"{name}/usr/*bin/{name}"))
    if found := (debian and debian[-1]) or shutil.which(name) or (unpacked and unpacked[0]):
        return str(found)
    if name not in PACKAGES:
        pytest.skip(f"{name} is not installed, and conda-forge lacks it; .ci/run takes it from Debian")
    prefix = TOOLS / PACKAGES[name]
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not list(prefix.rglob(name)):
            asyncio.run(_install(PACKAGES[name], prefix))
    return str(next(path for path in prefix.rglob(name) if path.is_file()))


def environment_of(name):
    """Lets a program from Debian find the libraries that .ci/run has unpacked with it."""
    return os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, TOOLS.glob(f"{name}/usr/lib/*-linux-gnu")))}


async def _install(package, prefix):
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
