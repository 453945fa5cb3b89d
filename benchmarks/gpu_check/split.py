"""A model that is split over two GPUs answers as it does on one."""

from benchmarks.gpu_check.models import prompt_tree, small_engine
from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import SAME_STATE_ERROR, largest_error, require_kernels, run
from prefixq_engine.weights.gguf_file import GGUFFile

TWO_GPUS = "cuda:0,1"


def check_split(files: dict[str, GGUFFile], length: int, report: Report) -> None:
    table(
        f"On {TWO_GPUS} against one GPU, in the default precision. The tokens must be the same, and their logprobs "
        f"within {SAME_STATE_ERROR}.",
        *("split model", "largest error", "steps with a graph"),
    )
    requests = prompt_tree(length)
    for name, file in files.items():
        with report.attempt(f"{name} on two GPUs"):
            report.time_left()
            expected = run(small_engine(file, "cuda:0"), requests, report)
            engine = small_engine(file, TWO_GPUS)
            done = run(engine, requests, report)
            require_kernels(engine)
            error = largest_error(done.answers, expected.answers)
            row(f"{name} on two GPUs", f"{error:.1e}", f"{done.graph_share:.0%}")
            if not error <= SAME_STATE_ERROR:
                raise Failed("the answers differ from one GPU's")
