"""What `Gpu` asks of torch's CUDA, with that replaced by a mock."""

from unittest.mock import MagicMock

import pytest
import torch

from prefixq_engine.backends.cuda.gpu import Gpu


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    return torch.cuda


def test_a_capture_that_fails_at_its_end_stops_the_allocator_and_gives_up_its_pool(cuda):
    cuda.graph_pool_handle.side_effect = ["spoilt", "fresh"]
    cuda.graph.return_value.__exit__.side_effect = [RuntimeError("capture was invalidated"), None]
    gpu = Gpu(1)
    with pytest.raises(RuntimeError, match="invalidated"):
        gpu.capture(lambda: 7)
    cuda.memory._cuda_endAllocateToPool.assert_called_once_with(1, "spoilt")
    assert gpu.capture(lambda: 7)() == 7
    assert cuda.graph.call_args.args[1] == "fresh"


def test_torch_has_the_function_that_stops_the_allocator():
    assert callable(torch.cuda.memory._cuda_endAllocateToPool)


def test_a_kernel_is_launched_with_its_own_gpu_as_the_current_one(cuda):
    kernel = MagicMock()
    kernel.__getitem__.return_value.side_effect = lambda: cuda.device.return_value.__enter__.assert_called_once()
    Gpu(2).launch(kernel, (1,))
    cuda.device.assert_called_once_with(2)
    kernel.__getitem__.return_value.assert_called_once()
