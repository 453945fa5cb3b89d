"""Check kernels, whole models and checkpoints on a GPU, then time models of real shapes there and check their answers.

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

from benchmarks.gpu_check.parts import PARTS, TIMED, Parts
from benchmarks.gpu_check.peers import compare_server
from benchmarks.gpu_check.report import Report, row, table
from benchmarks.gpu_check.shapes import SMALL
from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.errors import ModelError

ONE_PART_SECONDS = 280
SEVERAL_PARTS_SECONDS = 560


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    wanted = [part for part in PARTS if part in arguments.only or (part in TIMED and "speed" in arguments.only)]
    usual_seconds = ONE_PART_SECONDS if len(wanted) == 1 else SEVERAL_PARTS_SECONDS
    report = Report(usual_seconds if arguments.deadline is None else arguments.deadline)
    try:
        gpu = selection.find_gpu(arguments.device)
    except ModelError as error:
        print(error, file=sys.stderr)
        return 2
    _introduce(gpu)
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(gpu, Path(folder), arguments.architectures, report, small=arguments.small)
        for part in wanted:
            parts.run(part)
    if arguments.peer_url and set(wanted) & set(TIMED):
        with report.attempt("peer"):
            compare_server(arguments.peer_url, arguments.peer_model, parts.load.scale, parts.timings, report)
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
    parser.add_argument(
        "--only",
        type=some_of([*PARTS, "speed"]),
        default=PARTS,
        help=f"some of {','.join(PARTS)}; speed stands for {','.join(TIMED)}",
    )
    parser.add_argument("--architectures", type=some_of(SMALL), default=SMALL, help=f"some of {','.join(SMALL)}")
    parser.add_argument(
        "--deadline",
        type=float,
        help=f"seconds; what does not fit is skipped and named. By default {ONE_PART_SECONDS} for one part, "
        f"and {SEVERAL_PARTS_SECONDS} for several",
    )
    parser.add_argument("--peer-url", help="an OpenAI-compatible server; its key, if any, is read from PEER_API_KEY")
    parser.add_argument("--peer-model", default="default", help="the model's name there")
    return parser.parse_args(argv)


def _introduce(gpu: Gpu | None) -> None:
    table("This host.", "what", "which")
    row("Python", platform.python_version())
    for package in ("torch", "triton", "numpy", "gguf", "tokenizers", "llguidance", "transformers"):
        row(package, next((found.version for found in metadata.distributions(name=package)), "absent"))
    if gpu:
        major, minor = gpu.capability
        row("GPU", f"{gpu.name}, sm_{major}{minor}, {gpu.total_bytes / 2**30:.0f} GiB")
        row("CUDA", torch.version.cuda)


if __name__ == "__main__":
    sys.exit(main())
