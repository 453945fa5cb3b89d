"""The kernel for a layer's experts, against the simpler kernels that it stands for."""

from functools import partial

import pytest
import torch

from prefixq_engine.backends import composed
from prefixq_engine.backends.cpu import library
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.operations import ExpertBiases, SharedExpert, SigmoidScores
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.experts import GroupedByExpert, expert_networks
from tests.support.quantised import random_matrix

COUNT = 5
LAYERS = {
    "4 bits": ("silu", ("Q4_0", "Q4_0", "Q4_0"), 64, 96),
    "k-quants": ("gelu", ("Q4_K", "Q4_K", "Q6_K"), 256, 256),
    "a codebook and a table": ("silu", ("IQ2_XS", "IQ4_XS", "IQ4_NL"), 256, 32),
    "gate and up of other types": ("silu", ("Q8_0", "Q4_0", "Q5_1"), 64, 64),
    "floats beside bytes": ("silu", ("F16", "Q8_0", "BF16"), 64, 37),
    "floats of odd sizes": ("gelu", ("F32", "BF16", "F16"), 301, 21),
    "gpt-oss": ("clamped_swiglu", ("MXFP4", "MXFP4", "MXFP4"), 96, 96),
    "gpt-oss with other types": ("clamped_swiglu", ("Q4_0", "Q8_0", "F32"), 64, 40),
    "ungated": (None, ("Q4_0", "Q8_0"), 64, 32),
    "ungated floats": (None, ("F16", "F32"), 50, 19),
}
"""The activation, the types of gate, up and down, the width, and the inner size."""


def cpu_backend(threads):
    best = library.supported_instructions()[0]
    loaded = library.Library(library.find_library(best))
    loaded.threads = threads
    return CpuBackend(loaded, best)


class Layer:
    def __init__(self, folder, activation, types, width, inner):
        torch.manual_seed(0)
        shapes = [(inner, width)] * (len(types) - 1) + [(width, inner)]
        self.activation = activation
        self.matrices = [
            [random_matrix(folder, name, *shape, seed=COUNT * part + expert) for expert in range(COUNT)]
            for part, (name, shape) in enumerate(zip(types, shapes, strict=True))
        ]
        self.biases = None
        if activation == "clamped_swiglu":  # These are large enough for both clamps.
            self.biases = ExpertBiases(*(torch.randn(COUNT, outputs) * 5 for outputs, _ in shapes))

    def mixture(self, backend):
        if self.activation is None:
            return backend.ungated_experts(*self.matrices)
        return backend.experts(*self.matrices, self.activation, self.biases)

    def networks(self, backend):
        experts = zip(*self.matrices, strict=True)
        if self.activation is None:
            return [backend.ungated_feed_forward(*map(backend.linear, matrices)) for matrices in experts]
        return expert_networks(backend, experts, self.activation, self.biases)


def uneven_scores(rows):
    """Nearly all rows take the first expert, and none the last."""
    return torch.randn(rows, COUNT) + torch.tensor([3, 0, 0, -1, -100])


@pytest.mark.parametrize("name", LAYERS)
def test_each_expert_gives_the_bits_of_its_own_products(name, tmp_path):
    backend = cpu_backend(threads=3)
    layer = Layer(tmp_path, *LAYERS[name])
    x = torch.randn(230, LAYERS[name][2])
    chosen = uneven_scores(len(x)).argmax(1, keepdim=True)
    by_expert = torch.stack([network(x) for network in layer.networks(backend)], 1)
    result = layer.mixture(backend)(x, chosen, torch.ones(len(x), 1))
    assert torch.equal(result, by_expert[torch.arange(len(x)), chosen[:, 0]])


@pytest.mark.parametrize("name", LAYERS)
def test_a_rows_mix_is_right_and_depends_on_no_other_row_or_thread(name, tmp_path):
    layer = Layer(tmp_path, *LAYERS[name])
    width = LAYERS[name][2]
    x, shared, residual = torch.randn(3, 120, width + 3)[:, :, :width]
    scores = uneven_scores(len(x))
    gate = torch.randn(len(x), 1)
    scales = torch.linspace(1, 2, COUNT)

    def in_steps(backend, rows):
        mixture = backend.routed(backend.routing(COUNT, 3, scales), layer.mixture(backend))
        steps = [slice(first, first + rows) for first in range(0, len(x), rows)]
        alone = torch.cat([mixture(x[own], scores[own]) for own in steps])
        whole = [mixture(x[own], scores[own], SharedExpert(shared[own], gate[own]), residual[own]) for own in steps]
        assert torch.equal(torch.cat(whole), alone + shared * backend.activate(gate, "sigmoid") + residual)
        return alone

    together = in_steps(cpu_backend(threads=1), len(x))
    twin = GroupedByExpert(layer.networks(cpu_backend(threads=1)))
    checks.agree(together, twin(x, *ReferenceBackend().routing(COUNT, 3, scales)(scores)), 1e-5)
    assert torch.equal(in_steps(cpu_backend(threads=1), 1), together)
    assert torch.equal(in_steps(cpu_backend(threads=3), 17), together)


@pytest.mark.parametrize(("count", "used"), [(1, 1), (37, 4), (256, 8), (20, 20)])
@pytest.mark.parametrize("kind", ["softmax", "scaled softmax", "sigmoid", "normalised sigmoid"])
def test_routing_gives_the_bits_of_its_parts_even_with_ties(kind, count, used):
    backend = cpu_backend(threads=3)
    torch.manual_seed(0)
    scores = (torch.randn(150, count) * 8).round() / 4
    scales = None if kind == "softmax" else torch.rand(count)
    if "softmax" in kind:
        routing = backend.routing(count, used, scales)
        parts = partial(composed.route, backend, used, scales)
    else:
        rule = SigmoidScores(torch.randn(count).round() / 8, 1e-6 if "normalised" in kind else None)
        routing = backend.sigmoid_routing(used, scales, rule)
        parts = partial(composed.route_by_sigmoid, backend, used, scales, rule)
    for result, expected in zip(routing(scores), parts(scores), strict=True):
        assert torch.equal(result, expected)


def test_a_row_that_is_not_numbers_spoils_only_itself(tmp_path):
    backend = cpu_backend(threads=3)
    mixture = backend.routed(backend.routing(COUNT, 2, None), Layer(tmp_path, *LAYERS["4 bits"]).mixture(backend))
    x = torch.randn(20, 64)
    scores = uneven_scores(len(x))
    expected = mixture(x, scores)
    x[0] = torch.nan
    scores[1] = torch.nan
    result = mixture(x, scores)
    assert result[:2].isnan().all()
    assert torch.equal(result[2:], expected[2:])


def test_no_rows_give_no_results_and_an_unknown_expert_is_refused(tmp_path):
    backend = cpu_backend(threads=3)
    mixture = Layer(tmp_path, *LAYERS["4 bits"]).mixture(backend)
    routed = backend.routed(backend.routing(COUNT, 2, None), mixture)
    assert routed(torch.empty(0, 64), torch.empty(0, COUNT)).shape == (0, 64)
    with pytest.raises(IndexError):
        mixture(torch.randn(1, 64), torch.tensor([[COUNT]]), torch.ones(1, 1))
