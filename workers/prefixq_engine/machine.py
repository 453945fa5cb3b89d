"""What this process may use: the machine's memory and cores, or its container's share of them."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _numbers(CGROUP / "memory.max") + _numbers(CGROUP / "memory/memory.limit_in_bytes")
    return min([physical, *limits])


def cpu_quota() -> int | None:
    """The cores that a container may keep busy, if it is limited."""
    older = _numbers(CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(CGROUP / "cpu/cpu.cfs_period_us")
    quota = _numbers(CGROUP / "cpu.max") or older
    return math.ceil(quota[0] / quota[1]) if len(quota) == 2 else None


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
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
