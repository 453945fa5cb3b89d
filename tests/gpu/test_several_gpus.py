"""One model over several GPUs, which reject each other's tensors."""

import random
from dataclasses import replace

import pytest
import torch

from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda import loading
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.split import SplitBackend
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights
from prefixq_engine.request import Sampling
from prefixq_engine.weights.matrix import Matrix
from tests.support.embeddings import embedded
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    load,
    poison,
    random_prompts,
    request,
    rounding_error,
    trie_size,
)
from tests.support.numbered_gpus import NumberedGpu, SeparateDevices
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import (
    EVERY_ARCHITECTURE,
    VOCABULARY,
    gguf_parts,
    hf_model,
    without_choice,
    write_gguf,
    write_quantised,
)

TWO = "cuda:0,1"
THREE = "cuda:0,1,2"


@pytest.fixture
def gpus(monkeypatch):
    gpus = [NumberedGpu(index) for index in range(3)]
    monkeypatch.setattr(selection, "find_gpu", lambda name: None if name == "cpu" else gpus[int(name[-1])])
    with SeparateDevices():
        yield gpus


@pytest.fixture
def trusted(gpus, monkeypatch):
    """Skips the check at start-up, which takes most of a test's time."""
    for backend in (CudaBackend, SplitBackend):
        monkeypatch.setattr(backend, "verify", lambda *_: None)
    return gpus


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    path = tmp_path_factory.mktemp("deep") / "deep.gguf"
    return write_gguf(path, *gguf_parts(hf_model("llama", num_hidden_layers=12)))


def layers_by_gpu(engine):
    return [len(shard.layers) for shard in engine._runner.model.shards]


def test_the_stand_ins_notice_a_layer_on_the_wrong_gpu(trusted, llama, monkeypatch):
    monkeypatch.setattr(Weights, "of_layer", lambda weights, _: weights)
    with pytest.raises(AssertionError):
        complete(load(llama, device=TWO), [request(0, [5, 6])])


@pytest.mark.parametrize("model_type", EVERY_ARCHITECTURE)
def test_every_architecture_gives_the_bits_of_one_gpu(trusted, model_type, tmp_path):
    path = write_quantised(tmp_path / "q.gguf", without_choice(model_type))
    requests = [*with_endings(text(0, 12), 0, 1, max_tokens=3), request(2, text(2, 5), 1, score_prompt=True)]
    engines = [load(path, dtype="auto", device=device, prefill_tokens=30, sequences=2) for device in (TWO, "cuda:2")]
    split, whole = (complete(engine, requests) for engine in engines)
    assert len(layers_by_gpu(engines[0])) == 2
    assert 0 < engines[0].graph_steps < engines[0].steps
    for answer, expected in zip(split, whole, strict=True):
        assert (answer.logprobs, answer.prompt_logprobs) == (expected.logprobs, expected.prompt_logprobs)


def test_embeddings_have_the_bits_of_one_gpu(trusted, llama):
    requests = [embedded(0, text(0, 9), "last"), embedded(1, text(1, 20), "mean")]
    engines = [load(llama, dtype="auto", device=device, prefill_tokens=16, sequences=1) for device in (TWO, "cuda:2")]
    split, whole = (complete(engine, requests) for engine in engines)
    assert 0 < engines[0].graph_steps < engines[0].steps
    assert [answer.embedding for answer in split] == [answer.embedding for answer in whole]


def test_each_gpu_checks_its_own_kernels(gpus, llama):
    launch = gpus[0].launch
    gpus[0].launch = lambda kernel, *rest, **more: kernel.__name__ == "_merge" or launch(kernel, *rest, **more)
    engine, requests = load(llama, dtype="auto", device=TWO, sequences=2), with_endings(text(0, 9), 0, 1)
    assert set(engine.backend.fallbacks) == {"attention"}
    assert rounding_error(llama, requests, complete(engine, requests)) < 0.1


def test_graphs_over_several_gpus_pass_their_check(gpus, llama):
    engine = load(llama, device=TWO, sequences=2)
    assert engine.backend.fallbacks == {}
    assert engine.healthy()


def test_prefixes_are_computed_once_and_answers_are_as_cold(trusted, model, kind):
    device = TWO if kind == "full" else THREE
    rng = random.Random(kind)
    prompts = random_prompts(rng, 6, VOCABULARY, longest_branch=40)
    shaped = Sampling(0.9, seed=1, repetition_penalty=1.2)
    requests = [request(key, prompt, rng.choice([1, 3, 6]), sampling=shaped) for key, prompt in enumerate(prompts)]
    engine = load(model, device=device, prefill_tokens=31, sequences=4)
    poison(engine)
    answers = complete(engine, requests)
    assert engine.computed_tokens - engine.decoded_tokens <= trie_size(prompts) + 16 * len(prompts)
    assert sum(answer.cached_tokens for answer in answers) > 0
    for answer, expected in zip(answers, complete(load(model, reuse=False, device="cpu"), requests), strict=True):
        assert_same_answer(answer, expected)
    assert engine.graph_steps == engine.steps
    assert_no_leak(engine.cache)


@pytest.mark.parametrize(("writer", "reader"), [(TWO, "cuda:2"), ("cuda:0", "cuda:2,1")])
def test_checkpoints_do_not_depend_on_the_split(trusted, model, writer, reader, tmp_path):
    site, later = Site(model, tmp_path, least_tokens=200), with_endings(text(0, 270), 2, 3, max_tokens=2)
    site.restart(device=writer, sequences=2).run(with_endings(text(0, 270), 0, 1, max_tokens=1))
    assert site.restart(device=reader, sequences=2).run(later) == 40
    for answer, expected in zip(site.answers, complete(load(model, device="cpu"), later), strict=True):
        assert_same_answer(answer, expected)


def test_layers_and_the_cache_follow_the_free_memory(trusted, deep):
    for gpu, room in zip(trusted, (1, 3, 2), strict=True):
        gpu.total_bytes = loading.LEAST_ROOM + (room << 30)
        gpu.working_bytes = lambda run, gpu=gpu: (gpu.total_bytes * 96 // 100 - (20 << 20)) // 2
    engine = load(deep, None, device=THREE, prefill_tokens=8, sequences=1)
    assert layers_by_gpu(engine) == [2, 6, 4]
    assert "stand-in 1 (layers 2 to 7)" in engine.backend.name
    # Each GPU has 20 MiB left, and the second holds half of the state.
    assert sum(size for _, size in engine.memory_use().values()) == pytest.approx(40 << 20, rel=0.001)


def test_a_model_that_fits_only_over_all_gpus_is_taken_by_them(trusted, deep):
    for gpu in trusted:
        gpu.total_bytes = loading.LEAST_ROOM + deep.stat().st_size * 45 // 100
    with pytest.raises(ModelError, match=r"needs 2\.0 GiB there, and 4\.0 GiB on all 2 GPUs\. Name more GPUs"):
        load(deep, device=TWO)
    assert sum(layers_by_gpu(load(deep, device=THREE, prefill_tokens=8, sequences=1))) == 12


def test_layers_that_share_keys_stay_with_their_source(trusted, tiny):
    trusted[1].total_bytes = 3 << 30
    model, each = tiny("gemma4_text"), replace(request(0, text(0, 9)), max_tokens=2)
    engine = load(model, device=TWO, sequences=1)
    assert layers_by_gpu(engine)[-1] > 2
    assert_same_answer(*complete(engine, [each]), *complete(load(model, device="cpu"), [each]))


def test_more_gpus_than_layers_are_refused_before_anything_is_read(trusted, llama, monkeypatch):
    monkeypatch.delattr(Matrix, "raw")
    with pytest.raises(ModelError, match="can be split over at most 2 GPUs; name fewer in --device"):
        load(llama, device=THREE)


def test_a_gpu_that_is_not_there_is_named(llama, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ModelError, match="--device cuda:2 cannot be used: torch finds only the GPUs 0 to 1"):
        load(llama, device="cuda:2,0")
