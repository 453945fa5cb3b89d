"""What this process may use: the machine's memory and cores, or the share that its cgroups allow."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
V2 = ""
"""Version 2 of cgroups has one hierarchy, which names no controller."""


def memory_bytes() -> int:
    """The machine's memory, or the lowest limit that a container, systemd or Slurm has set."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups(V2):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.high")
    for group in _cgroups("memory"):
        limits += _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def cpu_quota() -> int | None:
    """The cores that the process may keep busy, rounded up. None if no cgroup limits that."""
    limits = [_numbers(group / "cpu.max") for group in _cgroups(V2)]
    for group in _cgroups("cpu"):
        limits.append(_numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us"))
    # Each is a quota and a period. Without a limit, the quota is "max" or -1, and so is missing.
    return min((math.ceil(limit[0] / limit[1]) for limit in limits if len(limit) == 2), default=None)


def usable_cores() -> int:
    """The cores that the process may run on, as Slurm's and systemd's cpusets say, or its quota if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed)


def cache_folder() -> Path:
    """For what can be made again: converted models, fingerprints and compiled kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prefixq"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _cgroups(controller: str) -> list[Path]:
    """The folders of the process's cgroup and of its ancestors, as far as they are mounted."""
    root = CGROUP / controller
    names = _own_cgroup(controller)
    while names and not root.joinpath(*names).is_dir():  # A container may see only its own part of the hierarchy.
        names = names[1:]
    return [root.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _own_cgroup(controller: str) -> list[str]:
    """The names on the path to the process's cgroup in that controller's hierarchy."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return [name for name in path.split("/") if name not in ("", "..")]
    return []


def _numbers(path: Path) -> list[int]:
    """The unsigned integers in a file, or none if it cannot be read."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
