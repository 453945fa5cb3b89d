"""Fills Triton's cache on all cores, since an engine would compile its kernels one after another."""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any

import triton

from benchmarks.gpu_check import variants
from benchmarks.gpu_check.report import Report, paragraph
from prefixq_engine import machine
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import GGUFFile

MOST_PROCESSES = 32
Loading = tuple[GGUFFile, EngineSettings]
"""The arguments of an engine."""


class Precompiler:
    """It only saves time: whatever it misses, or fails to compile, is left to the engine and its checks."""

    def __init__(self, gpu: Gpu) -> None:
        """Make it before any kernel is launched."""
        self._target = variants.Target(gpu.capability, gpu.processors)
        self._cores = min(len(os.sched_getaffinity(0)), machine.cpu_quota() or MOST_PROCESSES, MOST_PROCESSES)
        self._prepared: list[Loading] = []
        self._variants: set[str] = set()
        self.missed = 0
        """The variants that this process had to compile by itself."""
        variants.settle_cache_keys()
        triton.knobs.compilation.listener = self._count_compilation

    def prepare(self, loadings: Sequence[Loading], report: Report) -> None:
        """Compiles what these engines will launch, and prints how long that took."""
        new = [loading for loading in loadings if loading not in self._prepared]
        if not new or triton.knobs.runtime.interpret:
            return
        self._prepared += new
        start = time.monotonic()
        deadline = start + report.time_left()
        known = len(self._variants)
        context = multiprocessing.get_context("forkserver")  # Its processes inherit the imports, and nothing of CUDA.
        context.set_forkserver_preload([variants.__name__])
        pool = ProcessPoolExecutor(self._cores, context, initializer=variants.settle_cache_keys)
        try:
            self._compile(new, pool, deadline)
        except Exception as error:  # The deadline, a process that died, or a kernel that does not compile.
            paragraph(f"Not all kernels were compiled ahead: {error!r:.300}")
        finally:
            pool.shutdown(cancel_futures=True)
        count = len(self._variants) - known
        paragraph(
            f"Compiling {count} variants of kernels on {self._cores} cores took {time.monotonic() - start:.0f} s."
        )

    def _compile(self, loadings: list[Loading], pool: ProcessPoolExecutor, deadline: float) -> None:
        """Raises an error of the pool's processes only when all else is done."""
        threads = max(1, self._cores // len(loadings))
        searches = [pool.submit(variants.find_variants, self._target, *loading, threads) for loading in loadings]
        compilations: list[Future[None]] = []
        for search in as_completed(searches, deadline - time.monotonic()):
            found = {} if search.exception() else search.result()
            for variant in found.keys() - self._variants:
                compilations.append(pool.submit(variants.compile_variant, self._target, found[variant]))
                self._variants.add(variant)
        work: list[Future[Any]] = [*searches, *compilations]
        errors = [each.exception(deadline - time.monotonic()) for each in work]
        if error := next(filter(None, errors), None):
            raise error

    def _count_compilation(self, *, cache_hit: bool, **details: object) -> None:
        self.missed += not cache_hit
