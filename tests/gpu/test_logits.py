"""Logits come in float32, from sums that were not rounded to bfloat16."""

import pytest
import torch

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.reference import checks
from tests.support.quantised import random_matrix

FLOAT32_SUMS = 1e-5
"""Rounding the logits to bfloat16 would take about 2e-3."""


@pytest.mark.parametrize("by_twin", [False, True], ids=["kernel", "twin"])
@pytest.mark.parametrize(("name", "expands"), [("Q6_K", False), ("Q6_K", True), ("F16", False)])
def test_logits_are_the_float32_sums_for_any_number_of_rows(gpu, name, expands, by_twin, tmp_path, monkeypatch):
    monkeypatch.setattr(planes, "WEIGHTS_TOGETHER", 32 * 256)
    backend = CudaBackend(gpu, torch.bfloat16, expands=expands, fallbacks={"logits": "wrong"} if by_twin else {})
    matrix = random_matrix(tmp_path, name, 70, 256)
    bias = torch.linspace(-1, 1, 70)
    with_bias = backend.output_layer(matrix, bias)
    lookup, tied = backend.tied_embedding(matrix)
    weights = lookup(torch.arange(70)).float()
    checks.agree(weights, torch.from_numpy(matrix.dequantize()), 0.003)
    for rows in (1, 17, 257):
        x = checks.made_up(rows, 256)
        for layer, expected in ((tied, x @ weights.T), (with_bias, x @ weights.T + bias)):
            logits = layer(backend.place(x))
            assert logits.dtype == torch.float32
            checks.agree(logits, expected, FLOAT32_SUMS)
    assert ("_multiply" in gpu.launched) != by_twin
