"""Small decoding steps are replayed, and give the bits of steps that run the layers' Python."""

from types import SimpleNamespace

import pytest
import torch

from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.cpu.graphs import MOST_ROWS
from prefixq_engine.backends.cpu.library import Library, find_library, supported_instructions
from prefixq_engine.backends.cpu.recording import Recording
from tests.support.engines import assert_same_answer, complete, load, request
from tests.support.tiny_models import EVERY_ARCHITECTURE, SHAPES, WINDOW


@pytest.fixture
def library():
    return Library(find_library(supported_instructions()[0]))


def requests(first_token):
    """They end one after another, so that steps of every size follow each other."""
    prompts = [range(first_token + key, first_token + 3 * key + 5) for key in range(MOST_ROWS + 1)]
    return [request(key, list(prompt), WINDOW + 3 * key, logprobs=3) for key, prompt in enumerate(prompts)]


@pytest.mark.parametrize("name", list(EVERY_ARCHITECTURE | SHAPES))
def test_replayed_steps_give_the_same_bits(name, tiny, monkeypatch):
    replaying = load(tiny(name), dtype="auto", device="cpu")
    monkeypatch.setattr(CpuBackend, "capture_steps", lambda *_: None)
    plain = load(tiny(name), dtype="auto", device="cpu")
    for batch in (requests(10), requests(40)):  # The second replays what other sequences have recorded.
        for answer, expected in zip(complete(replaying, batch), complete(plain, batch), strict=True):
            assert_same_answer(answer, expected)
    assert plain.graph_steps == 0
    assert replaying.graph_steps == (0 if replaying._runner.model.narrows else 2 * 3 * MOST_ROWS)


def test_a_replay_follows_its_input_through_kernels_views_copies_and_changes_in_place(library):
    backend = CpuBackend(library, "any")

    def compute(x):
        left, right = (x + 1).chunk(2, -1)
        return backend.activate(left.T.contiguous(), "silu").mul_(right.T)

    x = torch.randn(3, 8)
    recording = Recording()
    with recording.record(library):
        result = compute(x)
    x.normal_()
    recording.replay()
    assert torch.equal(result, compute(x))


@pytest.mark.parametrize("read", [int, bool, torch.Tensor.item])
def test_python_that_depends_on_a_value_is_not_recorded(library, read):
    with (
        pytest.raises(RuntimeError, match="reads a tensor's value"),
        torch.inference_mode(),
        Recording().record(library),
    ):
        read(torch.ones(1))


def test_a_kernel_that_cannot_allocate_ends_a_replay(library, monkeypatch):
    statuses = iter([0, 1])
    monkeypatch.setattr(library, "kernels", SimpleNamespace(matmul=lambda: next(statuses)))
    recording = Recording()
    with recording.record(library):
        library.kernels.matmul()
    with pytest.raises(MemoryError):
        recording.replay()
