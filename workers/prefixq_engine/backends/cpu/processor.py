"""Asks the operating system which features this processor has."""

import ctypes
import platform
import re
from pathlib import Path

CPUINFO = Path("/proc/cpuinfo")
MACOS_FEATURES = {"asimddp": b"hw.optional.arm.FEAT_DotProd"}
"""The sysctl for each feature, by Linux's name for it."""


def processor_features() -> set[str]:
    """As Linux names them. The set is empty if the system does not tell."""
    return _macos_features() if platform.system() == "Darwin" else _linux_features()


def _linux_features() -> set[str]:
    """Their line is called "flags" on x86, and "Features" on Arm."""
    try:
        line = re.search(r"^(?:flags|Features)\s*:(.*)", CPUINFO.read_text(), re.MULTILINE)
    except OSError:
        return set()
    return set(line[1].split()) if line else set()


def _macos_features() -> set[str]:
    return {feature for feature, name in MACOS_FEATURES.items() if _sysctl_is_set(name)}


def _sysctl_is_set(name: bytes) -> bool:
    """False also if this version of macOS lacks the name."""
    value = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    status = ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(status == 0 and value.value)
