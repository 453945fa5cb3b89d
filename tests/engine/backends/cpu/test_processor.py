"""Which kernels a processor gets, from what its operating system says."""

import ctypes
import platform
from types import SimpleNamespace

import pytest

from prefixq_engine.backends.cpu import invariance, library, loading, processor
from prefixq_engine.numerics import KNOWN

pytestmark = pytest.mark.slow

ARMV8 = "fp asimd evtstrm aes pmull sha1 sha2 crc32"


def pretend(monkeypatch, system, machine):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)


@pytest.mark.parametrize(
    ("machine", "line", "expected"),
    [
        ("aarch64", f"Features\t: {ARMV8} atomics asimdhp asimdrdm asimddp ssbs", ["neon_dotprod", "portable"]),
        ("aarch64", f"Features\t: {ARMV8} cpuid", ["portable"]),
        ("armv7l", "Features\t: half thumb neon asimddp", ["portable"]),
        ("x86_64", "flags\t\t: fpu fma f16c avx2 avx_vnni\nvmx flags\t: vnmi", ["avx_vnni", "avx2", "portable"]),
        ("x86_64", None, ["portable"]),
    ],
)
def test_linux_lists_the_features(machine, line, expected, tmp_path, monkeypatch):
    pretend(monkeypatch, "Linux", machine)
    monkeypatch.setattr(processor, "CPUINFO", tmp_path / "cpuinfo")
    if line:
        processor.CPUINFO.write_text(f"processor\t: 0\n{line}\n")
    assert library.supported_instructions() == expected


@pytest.mark.parametrize(
    ("sysctls", "expected"),
    [
        ({b"hw.optional.arm.FEAT_DotProd": 1}, ["neon_dotprod", "portable"]),
        ({b"hw.optional.arm.FEAT_DotProd": 0}, ["portable"]),
        ({}, ["portable"]),
    ],
)
def test_macos_is_asked_for_each_feature(sysctls, expected, monkeypatch):
    arguments = (ctypes.c_char_p, ctypes.POINTER(ctypes.c_int32), ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

    @ctypes.CFUNCTYPE(ctypes.c_int, *arguments)
    def sysctlbyname(name, value, *_):
        if name not in sysctls:
            return -1
        value[0] = sysctls[name]
        return 0

    pretend(monkeypatch, "Darwin", "arm64")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert library.supported_instructions() == expected


@pytest.mark.parametrize(("system", "machine"), [("Linux", "aarch64"), ("Darwin", "arm64")])
def test_numerics_on_arm_name_the_instruction_set_and_are_on_record(system, machine, monkeypatch):
    pretend(monkeypatch, system, machine)
    names = [loading.arithmetic_name(each) for each in library.instructions_of_machine()]
    assert names == ["neon_dotprod", "portable_aarch64"]
    assert set(names) <= {numerics.instructions for numerics in KNOWN}
    assert set(names) <= invariance.DIGESTS.keys() & invariance.CODEBOOK_DIGESTS.keys()
