"""The families of `hybrid_models.py`, through the interpreted kernels and replayed steps."""

import pytest
import torch

from prefixq_engine.backends.cuda import checks as gpu_checks
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.operations import SigmoidScores
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.step import Step
from prefixq_engine.models.loading import load_model
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.state.kinds import Recurrent, StateSpace
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support import hybrid_models
from tests.support.engines import assert_same_answer, complete, load, poison, request
from tests.support.gpus import ROUNDING, EmptyGpu, OnlyOn
from tests.support.quantised import random_matrix
from tests.support.stores import text


@pytest.fixture
def trusted(gpu, monkeypatch):
    """Skips the check at start-up, which takes most of a test's time."""
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    return gpu


@pytest.mark.parametrize(("count", "used", "epsilon"), [(6, 6, 1e-6), (70, 3, None), (512, 22, 0.1)])
def test_sigmoid_routing(usual, count, used, epsilon):
    checks.check_sigmoid_routing(usual, count, used, epsilon)


def test_a_score_that_is_no_number_shows_in_the_shares_of_sigmoid_routing(usual):
    route = usual.sigmoid_routing(2, torch.ones(4), SigmoidScores(torch.zeros(4), 1e-6))
    experts, shares = route(usual.place(torch.tensor([[1, 2, torch.nan, 3]])))
    assert experts.tolist() == [[2, 3]]
    assert shares.isnan().all()


def test_quantised_experts_without_gates_equal_their_twin(usual, tmp_path):
    ups = [random_matrix(tmp_path, "Q4_0", 96, 32, seed=expert) for expert in range(3)]
    downs = [random_matrix(tmp_path, "Q5_1", 32, 96, seed=3 + expert) for expert in range(3)]
    gpu_checks.check_experts(usual, usual.ungated_experts(ups, downs))


@pytest.mark.parametrize(
    "kind", [Recurrent(70, 3), StateSpace(8, 4, 4, 24, 20, groups=2), StateSpace(8, 2, 1, 16, 40)], ids=str
)
def test_the_recurrence_equals_its_twin(backend, kind):
    checks.check_recurrence(backend, kind, ROUNDING[backend.dtype])


@pytest.mark.parametrize("model_type", ["lfm2_moe", "nemotron_h"])
def test_forked_prompts_in_graphs_answer_as_the_cpu_does_from_cold(trusted, quantised, model_type):
    path = quantised(model_type)
    requests = [request(key, [*text(0, 9), key, 7], 2) for key in range(2)]
    with torch.device("meta"):  # A tensor that was made without naming its device is then of no use.
        engine = load(path, sequences=2, prefill_tokens=16)
        poison(engine)
        answers = complete(engine, requests)
    assert trusted.replays == engine.steps
    for answer, expected in zip(answers, complete(load(path, reuse=False, device="cpu"), requests), strict=True):
        assert_same_answer(answer, expected)


@pytest.mark.parametrize("model_type", hybrid_models.SHAPES)
def test_no_layer_waits_for_the_gpu_or_uses_a_tensor_of_the_host(trusted, quantised, model_type):
    model = load_model(read_gguf(quantised(model_type)), CudaBackend(EmptyGpu(), torch.bfloat16, expands=False))
    run = DryRun(model.needs, [[1] * 300, [2] * 5], max_tokens=2)
    state = ModelState(model.state_kinds, run.sizes, model.backend.memory)
    for layout in run:
        step = Step(model.backend, state, layout)
        with OnlyOn("meta"):
            assert len(model(step)) == 2
