"""How many kernels a layer launches: Triton's, and torch's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.step import Step
from prefixq_engine.models.loading import load_model
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.gpus import EmptyGpu
from tests.support.tiny_models import EVERY_ARCHITECTURE, hf_model, write_quantised

ONLY_ALLOCATE = {"empty", "empty_like", "new_empty", "_unsafe_view"}


class Launches(TorchDispatchMode):
    """Every operation of torch counts, unless it only allocates or gives a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def launch(self, kernel, *_, **__):
        self.names.append(kernel.__name__)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if not function.is_view and function.overloadpacket.__name__ not in ONLY_ALLOCATE:
            self.names.append(str(function))
        return function(*arguments, **keywords or {})


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """As in real files, all matrices but the routers are quantised, and value heads share key heads."""
    sizes = {"shared_expert_intermediate_size": 32, "linear_value_head_dim": 32}
    model = hf_model("qwen3_5_moe_text", **EVERY_ARCHITECTURE["qwen3_5_moe_text"] | sizes)
    return write_quantised(tmp_path_factory.mktemp("hybrid") / "q.gguf", model)


@pytest.mark.parametrize("expands", [False, True], ids=["quantised", "expanded"])
@pytest.mark.parametrize("prompts", [[[1]] * 64, [[1] * 300, [2]]], ids=["64 rows", "301 rows"])
def test_a_hybrid_expert_layer_takes_at_most_28_launches(hybrid, expands, prompts, monkeypatch):
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    gpu = EmptyGpu()
    model = load_model(read_gguf(hybrid), CudaBackend(gpu, torch.bfloat16, expands=expands))
    run = DryRun(model.needs, prompts, step_tokens=512)
    layout = next(iter(run))
    assert layout.rows == sum(map(len, prompts))
    step = Step(model.backend, ModelState(model.state_kinds, run.sizes, model.backend.memory), layout)
    x, extras = model.embed(step)
    model.hidden(step)  # The step then has RoPE's rotations, which all layers share.

    mixers = set()
    for layer, block in enumerate(model._blocks):
        with Launches() as launches:
            gpu.launch = launches.launch
            block.finish(x, block.mixer(block.norm(x), step), extras[:, layer])
        assert "_multiply" in launches.names
        assert len(launches.names) <= 28, launches.names
        mixers.add(type(block.mixer).__name__)
    assert mixers == {"Attention", "DeltaNet"}
