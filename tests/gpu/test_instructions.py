"""What a quantised weight costs in the machine code of a product's main loop."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from prefixq_engine.backends.cuda import matmul, planes
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.weights.blocks import FORMATS, Type
from tests.support.compiling import NotingGpu, main_loop, run_compiling
from tests.support.quantised import random_matrix

OTHER_TYPES = ["Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"]
"""Each of the remaining ones compiles to the same code as one of these, or as Q4_K."""


@pytest.mark.parametrize(
    ("target", "products", "names"),
    [(80, "all", ["Q4_K"]), (90, "all", ["Q4_K"]), (86, "dearest", OTHER_TYPES), (90, "dearest", OTHER_TYPES)],
)
def test_a_weight_takes_few_instructions_and_is_expanded_in_registers(target, products, names):
    loops = [json.loads(line) for line in run_compiling(__file__, target, products, *names)]
    assert {loop["type"] for loop in loops} == set(names)
    for loop in loops:
        operations = loop["operations"]
        assert sum(operations.values()) / loop["weights"] <= (8 if FORMATS[Type[loop["type"]]].table else 7.25), loop
        assert operations["F2FP"] == loop["weights"] / 2, "each pair of weights is rounded once, in this loop"
        assert not operations.keys() & {"STS", "STSM"}, "nothing goes from registers to shared memory"
        assert "LDG" not in operations, "every load is made ahead of its use"


def print_loops(target, products, *names):
    """`products` is "all", for dense and grouped ones of few and of many rows, or "dearest", for one of these."""
    for name in names:
        gpu = NotingGpu(int(target))
        backend = CudaBackend(gpu, torch.bfloat16, expands=False)
        with tempfile.TemporaryDirectory() as folder:
            matrix = random_matrix(Path(folder), name, 1024, 1024)
            linear = backend.linear(matrix)
            experts = backend.experts([matrix], [matrix], [matrix], "silu")
        x = torch.zeros(matmul.HIGH_TILE, 1024, dtype=torch.bfloat16)
        linear(x)
        if products == "all":
            linear(x[:1])
            for rows in (x, x[:1]):
                experts(rows, torch.zeros(len(rows), 1, dtype=torch.int64), torch.ones(len(rows), 1))
        for _, compiled in gpu.compiled(only="_multiply"):
            weights = matmul.WIDTH * planes.DEPTH / (32 * compiled.metadata.num_warps)  # Of a thread, in one turn.
            print(json.dumps({"type": name, "weights": weights, "operations": main_loop(compiled)}))


if __name__ == "__main__":
    print_loops(*sys.argv[1:])
