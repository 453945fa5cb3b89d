"""Other compilers, other processors and builds without OpenMP give the bits on record.

test_kernels.py compares the builds that made that record with their twins.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from prefixq_engine.backends.cpu import build, invariance, library, loading
from tests.support.emulation.arm import CROSS_COMPILER, arm_library
from tests.support.emulation.builds import SIMDE_FLAGS, built_by, built_on_simde, compiler_that, require_header
from tests.support.engines import assert_same_answer, complete, load, request, rounding_error
from tests.support.programs import program
from tests.support.stores import text, with_endings

pytestmark = pytest.mark.slow

BEST = library.supported_instructions()[0]
WITHOUT_OPENMP = 'case "$*" in *-fopenmp*) echo "error: unsupported option" >&2; exit 1;; esac\nexec cc "$@" -O0'


def assert_bits_on_record(loaded, name):
    """Computing the digests also checks that no result depends on neighbours, steps or threads."""
    loaded.threads = 3
    assert invariance.kernel_digest(loaded) == invariance.DIGESTS[name]
    assert invariance.codebook_digest(loaded) == invariance.CODEBOOK_DIGESTS[name]


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "BUILT", tmp_path / "built")


@pytest.mark.parametrize("name", SIMDE_FLAGS)
def test_the_source_for_avx512_and_vnni_gives_its_bits_through_simde(name):
    assert_bits_on_record(library.Library(built_on_simde(name)), name)


def test_clang_gives_the_same_bits_as_gcc():
    require_header("clang", "omp.h")
    loaded = library.Library(built_by("clang", BEST))
    assert loaded.kernels.has_openmp()
    assert_bits_on_record(loaded, loading.arithmetic_name(BEST))


def test_clang_gives_the_same_bits_on_arm():
    program(CROSS_COMPILER)  # clang needs its linker and its C library.
    path = built_by("clang", "neon_dotprod", ["--target=aarch64-linux-gnu"], openmp=False)
    with arm_library(path, "neoverse-n1") as loaded:
        assert_bits_on_record(loaded, "neon_dotprod")


def test_the_portable_kernels_give_their_bits_on_an_arm_without_the_dot_product():
    with arm_library(built_by(CROSS_COMPILER, "portable", ["-O1"]), "cortex-a72") as loaded:
        assert_bits_on_record(loaded, "portable_aarch64")


def test_a_model_on_arm_is_close_to_float32_and_its_answers_depend_on_nothing_else(quantised, monkeypatch):
    model, requests = quantised("llama"), with_endings(text(0, 40), 0, 1, 2, max_tokens=4)
    path = built_by(CROSS_COMPILER, "neon_dotprod")
    with arm_library(path, "neoverse-n1") as loaded:
        monkeypatch.setattr(loading, "supported_instructions", lambda: ["neon_dotprod"])
        monkeypatch.setattr(loading, "find_library", lambda _: path)
        monkeypatch.setattr(loading, "Library", lambda _: loaded)
        loaded.threads = 3
        answers = complete(load(model, dtype="auto"), requests)
        loaded.threads = 1
        alone = complete(load(model, dtype="auto", reuse=False, prefill_tokens=7), requests[1:2])
    assert answers[0].numerics == "v3-float16-neon_dotprod"
    assert_same_answer(alone[0], answers[1])
    assert rounding_error(model, requests, answers) < 0.05


def test_without_openmp_the_kernels_give_the_same_answers_on_one_thread_and_say_so(
    quantised, tmp_path, monkeypatch, caplog
):
    model, requests = quantised("llama"), [request(0, [5, 6, 7])]
    usual = load(model, dtype="auto", threads=2)
    assert "one thread" not in caplog.text
    monkeypatch.setenv("CC", compiler_that(tmp_path, WITHOUT_OPENMP))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "BUILT", tmp_path / "built")
    engine = load(model, dtype="auto", threads=2)
    assert f"the {BEST} kernels run on one thread" in caplog.text
    assert (engine.backend.numerics, engine.backend.fallbacks) == (usual.backend.numerics, {})
    assert_same_answer(*complete(engine, requests), *complete(usual, requests))


@pytest.mark.usefixtures("nothing_built")
def test_kernels_for_one_thread_are_replaced_once_the_compiler_has_openmp(tmp_path, monkeypatch):
    for script, has_openmp in ((WITHOUT_OPENMP, 0), ('exec cc "$@" -O0', 1)):
        monkeypatch.setenv("CC", compiler_that(tmp_path, script))
        assert library.Library(library.find_library("portable")).kernels.has_openmp() == has_openmp


@pytest.mark.usefixtures("nothing_built")
def test_the_flags_for_macos_take_the_openmp_that_is_loaded_and_otherwise_one_thread(tmp_path, monkeypatch):
    """Linux's linker leaves names undefined without being told, so the compiler here drops that flag."""
    require_header("clang", "omp.h")
    script = """exec clang $(echo "$*" | sed 's/-undefined dynamic_lookup//') -O0"""
    monkeypatch.setenv("CC", compiler_that(tmp_path, script))
    monkeypatch.setattr(build.platform, "system", lambda: "Darwin")
    assert not library.Library(library.find_library("portable")).kernels.has_openmp()

    count_threads = """
import ctypes, os, sys
ctypes.CDLL("libomp.so.5", ctypes.RTLD_GLOBAL)
numbers, number = (ctypes.c_float * 30_000)(), ctypes.c_int64
ctypes.CDLL(sys.argv[1]).cos_sin(numbers, number(10_000), ctypes.byref(numbers, 40_000), 3)
print(len(os.listdir("/proc/self/task")))
"""
    threaded = library.BUILT / build.library_name("portable")
    assert subprocess.check_output([sys.executable, "-c", count_threads, threaded], text=True) == "3\n"


def test_a_wheel_from_a_compiler_without_openmp_has_kernels_that_need_no_compiler(tmp_path, monkeypatch):
    only_portable = f'case "$*" in *" -m"*) exit 1;; esac\n{WITHOUT_OPENMP}'  # The others would only take time.
    environment = os.environ | {"CC": compiler_that(tmp_path, only_portable)}
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    built = subprocess.run(command, cwd=Path(__file__).parents[4], env=environment, capture_output=True, text=True)
    assert "portable kernels run on one thread" in built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    monkeypatch.setenv("CC", "absent-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "BUILT", tmp_path / "prefixq_engine/backends/cpu/built")
    assert library.find_library("portable").parent == library.BUILT
