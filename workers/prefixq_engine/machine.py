"""What this process may use: the machine's memory and cores, or its container's share of them."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_v2 = _numbers(CGROUP / "memory.max")
    cgroup_v1 = _numbers(CGROUP / "memory/memory.limit_in_bytes")
    return min([physical, *cgroup_v2, *cgroup_v1])


def cpu_quota() -> int | None:
    """The cores that a container may keep busy, rounded up. None if it is not limited."""
    cgroup_v2 = _numbers(CGROUP / "cpu.max")
    cgroup_v1 = _numbers(CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(CGROUP / "cpu/cpu.cfs_period_us")
    numbers = cgroup_v2 or cgroup_v1
    if len(numbers) != 2:  # Without a limit, the quota is "max" or -1.
        return None
    quota, period = numbers
    return math.ceil(quota / period)


def cache_folder() -> Path:
    """For what can be made again: converted models, fingerprints and compiled kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prefixq"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _numbers(path: Path) -> list[int]:
    """The unsigned integers in a file, or none if it cannot be read."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
