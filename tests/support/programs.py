"""Finds the servers and tools that tests run. Those that are missing are installed from conda-forge into .tools/."""

import asyncio
import fcntl
import shutil
from functools import cache
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"
PACKAGES = {
    "initdb": "postgresql",
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "prometheus": "prometheus",
    "docker-compose": "docker-compose",
}


@cache
def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := (debian and debian[-1]) or shutil.which(name) or shutil.which(name, path=TOOLS / name / "usr/bin"):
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


async def _install(package, prefix):
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
