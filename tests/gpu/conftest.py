import pytest

pytest.importorskip("triton")

import torch

from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda.backend import CudaBackend
from tests.support.gpus import ROUNDING, InterpretedGpu


@pytest.fixture
def gpu(monkeypatch):
    """Engines take it, unless they ask for the CPU."""
    gpu = InterpretedGpu()
    monkeypatch.setattr(selection, "find_gpu", lambda device: None if device == "cpu" else gpu)
    return gpu


@pytest.fixture
def usual(gpu):
    return CudaBackend(gpu, torch.bfloat16, expands=False)


@pytest.fixture(params=ROUNDING, ids=str)
def backend(gpu, request):
    return CudaBackend(gpu, request.param, expands=request.param == torch.float32)
