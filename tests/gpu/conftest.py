import pytest

pytest.importorskip("triton")

from prefixq_engine.backends import selection
from tests.support.gpus import InterpretedGpu


@pytest.fixture
def gpu(monkeypatch):
    """Engines take it, unless they ask for the CPU."""
    gpu = InterpretedGpu()
    monkeypatch.setattr(selection, "find_gpu", lambda device: None if device == "cpu" else gpu)
    return gpu
