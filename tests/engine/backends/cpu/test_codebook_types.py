"""IQ1, IQ2 and IQ3 weights: their memory, their exact values and their numerics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from prefixq_engine.backends.cpu import invariance, library, packing
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.weights.gguf_file import GGUFFile, StoredTensor, read_gguf
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, Matrix
from prefixq_engine.weights.sizes import quantised_bytes
from tests.support.engines import assert_same_answer, complete, load, rounding_error
from tests.support.quantised import random_rows
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

each_type = pytest.mark.parametrize("kind", sorted(CODEBOOK_TYPES), ids=lambda kind: kind.name)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Writes a model whose matrices all have one type."""
    folder = tmp_path_factory.mktemp("codebooks")
    metadata, tensors = gguf_parts(hf_model("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1))

    def write(name):
        shapes = {key: value.shape for key, value in tensors.items() if value.ndim > 1}
        matrices = {key: (random_rows(name, *shapes[key], seed), Type[name]) for seed, key in enumerate(shapes)}
        return write_gguf(folder / f"{name}.gguf", metadata, tensors | matrices)

    return write


@pytest.fixture
def allocated(monkeypatch):
    """The bytes of each matrix that is packed."""
    sizes = []
    unwritten = packing.unwritten

    def counted(*shape, dtype):
        memory = unwritten(*shape, dtype=dtype)
        sizes.append(memory.nbytes)
        return memory

    monkeypatch.setattr(packing, "unwritten", counted)
    return sizes


def stored(folder, kind, raw):
    raw.tofile(folder / "rows")
    return StoredTensor("rows", folder / "rows", 0, kind, (len(raw), 256))


def best_backend():
    best = library.supported_instructions()[0]
    return CpuBackend(library.Library(library.find_library(best)), best)


@each_type
def test_a_matrix_takes_what_was_predicted_and_at_most_1_6_times_its_bytes(kind, tmp_path, allocated):
    tensor = stored(tmp_path, kind, random_rows(kind.name, 32, 256))
    best_backend().linear(Matrix.of(tensor))
    assert allocated == [quantised_bytes(GGUFFile([], {}, {"rows": tensor}))]
    assert allocated[0] <= 1.6 * tensor.size


@each_type
def test_every_weight_keeps_its_exact_value_even_with_a_denormal_factor(kind, tmp_path):
    """So many rows have each entry of the codebook about eight times or more."""
    raw = np.random.default_rng(0).integers(0, 256, random_rows(kind.name, 513, 256).shape, np.uint8)
    raw[:, -1 if kind == Type.IQ1_M else 1] &= 0xBF  # The factor is finite, and one in sixteen is denormal.
    matrix = Matrix.of(stored(tmp_path, kind, raw))
    rows = best_backend().embedding(matrix)(torch.arange(len(raw)))
    assert torch.equal(rows, torch.from_numpy(matrix.dequantize()))


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_XXS"])
def test_a_file_loads_without_conversion_into_at_most_1_6_times_its_size(name, model_of, allocated, monkeypatch):
    path = model_of(name)
    load(path, dtype="auto")  # So that the checks that run once are not counted.
    monkeypatch.setattr("prefixq_engine.backends.cpu.loading._check_products", lambda *_: None)
    monkeypatch.setattr("prefixq_engine.backends.cpu.loading._check_codebooks", lambda *_: "")
    allocated.clear()
    with monkeypatch.context() as patch:
        patch.delattr(quants, "quantize")
        engine = load(path, dtype="auto")
    file = read_gguf(path)
    assert not engine.backend.fallbacks
    assert sum(allocated) <= 1.6 * sum(tensor.size for tensor in file.tensors.values())
    assert engine.backend.weight_bytes == quantised_bytes(file) == pytest.approx(sum(allocated), rel=0.03)


def test_answers_are_close_to_float32_and_do_not_depend_on_their_neighbours(model_of):
    path, requests = model_of("IQ2_XS"), with_endings(text(0, 40), 0, 1, 2, max_tokens=4)
    answers = complete(load(path, dtype="auto", threads=2), requests)
    assert rounding_error(path, requests, answers) < 0.05
    alone = load(path, dtype="auto", reuse=False, prefill_tokens=7)
    assert_same_answer(complete(alone, requests[1:2])[0], answers[1])


def test_checkpoints_from_weights_that_were_rounded_to_q8_0_are_of_other_numerics(model_of, llama, tmp_path):
    prefix = text(0, 600)
    site = Site(model_of("IQ3_S"), tmp_path).restart(dtype="auto")
    own, usual = site.engine.backend.numerics, load(llama, dtype="auto").backend.numerics
    assert own.name() == f"{usual.name()}-iq"
    site.engine.backend.numerics = replace(own, codebooks=False)
    site.connect().run(with_endings(prefix, 0, 1))
    assert site.lengths() == [600]
    assert site.restart(dtype="auto").run(with_endings(prefix, 2, 3)) == 640
    assert site.restart(dtype="auto").run(with_endings(prefix, 4)) == 20
    assert site.answers[0].numerics == own.name()


def test_other_bits_for_these_types_change_the_numerics_of_their_files_alone(model_of, llama, monkeypatch, caplog):
    usual = load(llama, dtype="auto").backend.numerics
    digest = invariance.CODEBOOK_DIGESTS[usual.instructions]
    monkeypatch.setitem(invariance.CODEBOOK_DIGESTS, usual.instructions, "another")
    assert load(model_of("IQ1_M"), dtype="auto").backend.numerics.name() == f"{usual.name()}_{digest}-iq"
    assert load(llama, dtype="auto").backend.numerics == usual
    assert "other bits for IQ weights" in caplog.text
