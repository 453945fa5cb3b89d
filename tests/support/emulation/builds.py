"""Builds the kernels with other compilers and for other processors. A test that lacks the tools is skipped."""

import fcntl
import shlex
import subprocess
from pathlib import Path

import pytest

from prefixq_engine.backends.cpu import build, library
from tests.support.programs import program

SIMDE = Path(__file__).with_name("simde.h")
SIMDE_FLAGS = {"avx512_vnni": ["-DWITH_AVX512", "-DWITH_VNNI"], "avx512": ["-DWITH_AVX512"], "avx_vnni": []}


def built_by(compiler, instructions, more_flags=(), *, openmp=True):
    """The library, which is built once for all of pytest's processes, and kept until the sources change."""
    command = shlex.quote(program(compiler))
    folder = library.BUILT / compiler
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / build.library_name(instructions, more_flags, openmp=openmp)
    with path.with_suffix(".lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("CC", command)
        return path if path.exists() else build.build(instructions, folder, more_flags, openmp=openmp)


def built_on_simde(instructions):
    """A library for AVX2, made of the source for a later instruction set. Clang reads SIMDe much faster than GCC."""
    if "avx2" not in library.supported_instructions():
        pytest.skip("this processor lacks AVX2")
    require_header("clang", "omp.h")
    require_header("clang", "simde/simde-common.h")
    version = f"-DSIMDE_H_CHANGED={SIMDE.stat().st_mtime_ns}"  # So that the library's name changes with that file.
    return built_by("clang", "avx2", ["-O0", "-include", str(SIMDE), version, *SIMDE_FLAGS[instructions]])


def require_header(compiler, header):
    source = f"#include <{header}>\n"
    if subprocess.run([program(compiler), "-E", "-"], input=source, capture_output=True, text=True).returncode:
        pytest.skip(f"{compiler} finds no {header}; .ci/run takes it from Debian")


def compiler_that(folder, script):
    """A value for CC that runs a shell script, which gets the compiler's arguments."""
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)
