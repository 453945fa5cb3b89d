"""Check kernels, whole models and checkpoints on a GPU, then time models of real shapes there.

Exits with 1 if a check fails, and with 2 if the device cannot be used. A missed target is no failure.
"""

import argparse
import platform
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu_check.checkpoints import check_checkpoints
from benchmarks.gpu_check.models import CACHE_MEMORY, check_models, small_engine
from benchmarks.gpu_check.peers import compare_server, compare_transformers
from benchmarks.gpu_check.rates import measure
from benchmarks.gpu_check.report import Report, row, table
from benchmarks.gpu_check.runs import free_memory
from benchmarks.gpu_check.shapes import REAL, SMALL, shape_of
from benchmarks.gpu_check.speed import Load, Timings, time_model
from benchmarks.gpu_check.weights import every_type, write_model
from prefixq_engine.backends.interface import Backend
from prefixq_engine.errors import ModelError

PARTS = ("models", "checkpoint", "speed")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    report, length = Report(arguments.deadline), 100 if arguments.small else 700
    with tempfile.TemporaryDirectory() as folder:
        files = {
            name: write_model(Path(folder, f"{name}.gguf"), shape_of(SMALL[name]), every_type)
            for name in arguments.architectures
        }
        try:
            device = _introduce(small_engine(next(iter(files.values())), arguments.device).backend)
        except ModelError as error:
            print(error, file=sys.stderr)
            return 2
        if "models" in arguments.only:
            check_models(files, arguments.device, length, report)
        if "checkpoint" in arguments.only:
            check_checkpoints(files, arguments.device, length, report)
        if "speed" in arguments.only:
            with report.attempt("speed"):
                _benchmark(arguments, Path(folder, "timed.gguf"), device, report)
    return report.close()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
        def names(text: str) -> list[str]:
            if not set(text.split(",")) <= set(choices):
                raise argparse.ArgumentTypeError(f"give some of {','.join(choices)}")
            return text.split(",")

        return names

    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny shapes and workloads, to try the command itself")
    parser.add_argument("--only", type=some_of(PARTS), default=PARTS, help=f"some of {','.join(PARTS)}")
    parser.add_argument("--architectures", type=some_of(SMALL), default=SMALL, help=f"some of {','.join(SMALL)}")
    parser.add_argument("--deadline", type=float, default=560, help="seconds; what does not fit is skipped and named")
    parser.add_argument("--peer-url", help="an OpenAI-compatible server; its key, if any, is read from PEER_API_KEY")
    parser.add_argument("--peer-model", default="default", help="the model's name there")
    return parser.parse_args(argv)


def _introduce(backend: Backend) -> torch.device:
    table("This host.", "what", "which")
    row("Python", platform.python_version())
    for package in ("torch", "triton", "numpy", "gguf", "tokenizers", "transformers"):
        row(package, next((found.version for found in metadata.distributions(name=package)), "absent"))
    row("backend", f"{backend.name}; activations in {backend.dtype}")
    if backend.device.type == "cuda":
        card = torch.cuda.get_device_properties(backend.device)
        row("card", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
        row("CUDA", torch.version.cuda)
    return backend.device


def _benchmark(arguments: argparse.Namespace, path: Path, device: torch.device, report: Report) -> None:
    report.time_left()
    load = Load(1 / 8, 4, 64, CACHE_MEMORY) if arguments.small else Load(16, 32, 1024)
    models = {name: sizes for name, sizes in REAL.items() if sizes.architecture in arguments.architectures}
    if arguments.small:
        models = {f"small {sizes.architecture}": SMALL[sizes.architecture] for sizes in models.values()}
    rates = measure(device, arguments.small)
    table("The device's measured rates.", "bfloat16 matrix product", "memory")
    row(f"{rates.operations / 1e12:.3g} TFLOP/s", f"{rates.memory / 1e9:,.1f} GB/s")

    ours: dict[str, Timings] = {}
    for name, sizes in models.items():
        free_memory(device)
        with report.attempt(name):
            ours[name] = time_model(name, sizes, path, arguments.device, load, rates, report)
    free_memory(device)
    if arguments.peer_url:
        with report.attempt("peer"):
            compare_server(arguments.peer_url, arguments.peer_model, load.scale, ours, report)
    for name, timings in ours.items():
        if timings.sample_seconds:
            with report.attempt(f"{name} on transformers"):
                compare_transformers(name, models[name], timings, device, report)
            free_memory(device)


if __name__ == "__main__":
    sys.exit(main())
