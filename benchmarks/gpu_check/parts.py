"""The parts of the check, each of which can run alone, and compiles only what it needs."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.gpu_check.answers import MEAN_ERRORS, check_answers, reference_engine
from benchmarks.gpu_check.checkpoints import STATE_KINDS, check_checkpoints
from benchmarks.gpu_check.models import CACHE_MEMORY, FORMS, check_models, small_settings
from benchmarks.gpu_check.peers import MODEL_TYPES, compare_transformers
from benchmarks.gpu_check.rates import Rates, measure
from benchmarks.gpu_check.report import Report, Skipped, paragraph, row, table
from benchmarks.gpu_check.runs import free_memory
from benchmarks.gpu_check.shapes import REAL, SMALL, Sizes, shape_of
from benchmarks.gpu_check.speed import Load, Timings, time_model
from benchmarks.gpu_check.split import TWO_GPUS, check_split
from benchmarks.gpu_check.weights import deepened, every_type, q4_k_m, write_model
from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.engine import Engine
from prefixq_engine.errors import ModelError
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import GGUFFile

TIMED = {"experts": "Qwen3.5-35B-A3B", "dense": "Qwen3-8B", "hybrid": "Qwen3.5-4B"}
PARTS = ("models", "checkpoint", "gpus", *TIMED)
"""In the order in which they run: a wrong answer tells more than a slow one."""
FIRST_ARCHITECTURES = ("qwen35moe", "gemma4", "qwen3", "nemotron_h_moe")
"""Between them, they use every kernel and every kind of state."""
LENGTH = 700
SMALL_LENGTH = 100
"""Of the small models' prompts."""
LOAD = Load(scale=16, batch=32, length=1024)
SMALL_LOAD = Load(scale=1 / 8, batch=4, length=64, cache_memory=CACHE_MEMORY)
STORED_LAYERS = 4
"""A timed model repeats so many layers, which hold all its shapes and types. Its file is then quick to write."""
ROOM_FOR_WEIGHTS = 1.5
"""A timed model needs a GPU of so many times its size in a file."""
LOADING_SECONDS = 30
"""Loading a model of real size cannot be interrupted, so none starts with less time left."""
TIMED_SHARE = 0.65
"""Of the time that is left once a model is loaded. The rest is for checking the answers."""


class Parts:
    def __init__(
        self, gpu: Gpu | None, folder: Path, architectures: Collection[str], report: Report, *, small: bool
    ) -> None:
        """Without a `gpu`, all runs on the CPU. With `small`, the timed models and their workloads are tiny."""
        self._gpu = gpu
        self._device_name = "cuda" if gpu else "cpu"
        self._device = gpu.device if gpu else torch.device("cpu")
        self._folder = folder
        self._architectures = [name for name in dict.fromkeys([*FIRST_ARCHITECTURES, *SMALL]) if name in architectures]
        self._report = report
        self._small = small
        self._length = SMALL_LENGTH if small else LENGTH
        self._loading_seconds = 0 if small else LOADING_SECONDS
        self._precompiler = None
        if gpu:
            from benchmarks.gpu_check.precompile import Precompiler  # Only a GPU needs Triton.

            self._precompiler = Precompiler(gpu)
        self.load = SMALL_LOAD if small else LOAD
        self.timings: dict[str, Timings] = {}
        """By model."""

    def run(self, part: str) -> None:
        """Takes one of PARTS."""
        work: dict[str, Callable[[], None]] = {
            "models": self._check_models,
            "checkpoint": self._check_checkpoints,
            "gpus": self._check_split,
            **{name: partial(self._time, model) for name, model in TIMED.items()},
        }
        start = time.monotonic()
        with self._report.attempt(f"the part {part}"):
            self._report.time_left()
            free_memory(self._device)
            work[part]()
            paragraph(f"The part {part} took {time.monotonic() - start:.0f} s.")
        if self._precompiler and self._precompiler.missed:
            paragraph(f"So far, {self._precompiler.missed} variants were not compiled ahead, but one by one.")

    def _check_models(self) -> None:
        files = self._small_files
        self._precompile(files.values(), [small_settings(self._device_name, *form) for form in FORMS])
        check_models(files, self._device_name, self._length, self._report)

    def _check_checkpoints(self) -> None:
        files = self._prepared_files(STATE_KINDS.values())
        check_checkpoints(files, self._device_name, self._length, self._report)

    def _check_split(self) -> None:
        if self._gpu is None:
            raise Skipped("without a second GPU")
        try:
            selection.find_gpu("cuda:1")
        except ModelError:
            raise Skipped("without a second GPU") from None
        files = self._prepared_files(["qwen35moe", *STATE_KINDS.values()])
        check_split(files, self._length, self._report)
        check_checkpoints(files, TWO_GPUS, self._length, self._report)

    def _time(self, name: str) -> None:
        sizes = REAL[name]
        if sizes.architecture not in self._architectures:
            raise Skipped("for --architectures")
        if self._small:
            name = f"small {sizes.architecture}"
            sizes = replace(SMALL[sizes.architecture], layers=STORED_LAYERS + 1)
        file = self._timed_file(sizes)
        timings = self.timings[name] = self._load_and_time(name, file, sizes)

        free_memory(self._device)
        with self._report.attempt(f"{name} answers"):
            self._check_answers(name, file, sizes, timings)
        free_memory(self._device)
        if timings.sample_seconds and sizes.architecture in MODEL_TYPES:
            with self._report.attempt(f"{name} on transformers"):
                self._report.time_left(self._loading_seconds)
                compare_transformers(name, sizes, timings, self._device)

    def _timed_file(self, sizes: Sizes) -> GGUFFile:
        """Also compiles its kernels, for both forms of the weights, since only a timing decides between them."""
        self._report.time_left(2 * self._loading_seconds)
        shape = shape_of(replace(sizes, layers=STORED_LAYERS))
        stored = write_model(self._folder / f"timed-{sizes.architecture}.gguf", shape, q4_k_m)
        file = deepened(stored, sizes.layers)
        needed = ROOM_FOR_WEIGHTS * sum(tensor.size for tensor in file.tensors.values())
        if self._gpu and self._gpu.total_bytes < needed:
            raise Skipped(f"without a GPU of {needed / 2**30:.0f} GiB")
        self._precompile([stored], [EngineSettings(expand_weights=expand) for expand in (False, True)])
        return file

    def _load_and_time(self, name: str, file: GGUFFile, sizes: Sizes) -> Timings:
        rates = self._rates
        free_memory(self._device)
        self._report.time_left(self._loading_seconds)
        start = time.monotonic()
        engine = Engine(file, EngineSettings(self.load.cache_memory, device=self._device_name))
        parameters = sum(tensor.elements for tensor in file.tensors.values())
        paragraph(
            f"{name} in Q4_K and Q6_K: {parameters / 1e6:,.0f} M random parameters, held in "
            f"{engine.backend.weight_bytes / 1e6:,.0f} MB, loaded in {time.monotonic() - start:.0f} s "
            f"on {engine.backend.name}."
        )
        with self._report.within(TIMED_SHARE):
            return time_model(name, engine, sizes, self.load, rates, self._report)

    def _check_answers(self, name: str, file: GGUFFile, sizes: Sizes, timings: Timings) -> None:
        self._report.time_left(self._loading_seconds)
        reference = reference_engine(file, self._gpu, self.load.cache_memory)
        check_answers(name, reference, timings.answers, MEAN_ERRORS[sizes.architecture], self._report)

    def _prepared_files(self, architectures: Collection[str]) -> dict[str, GGUFFile]:
        """Those of the small models, with their kernels compiled for the default precision."""
        files = {name: file for name, file in self._small_files.items() if name in architectures}
        self._precompile(files.values(), [small_settings(self._device_name)])
        return files

    def _precompile(self, files: Iterable[GGUFFile], settings: list[EngineSettings]) -> None:
        if self._precompiler:
            self._precompiler.prepare(list(product(files, settings)), self._report)

    @cached_property
    def _small_files(self) -> dict[str, GGUFFile]:
        return {
            name: write_model(self._folder / f"{name}.gguf", shape_of(SMALL[name]), every_type)
            for name in self._architectures
        }

    @cached_property
    def _rates(self) -> Rates:
        rates = measure(self._device, self._small)
        table("The device's measured rates.", "bfloat16 matrix product", "memory")
        row(f"{rates.operations / 1e12:.3g} TFLOP/s", f"{rates.memory / 1e9:,.1f} GB/s")
        return rates
