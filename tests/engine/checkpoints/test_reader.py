"""A restarted engine starts from checkpoints, and answers as if cold."""

import random
import shutil
import threading

import pytest
from safetensors import safe_open

from prefixq_engine.checkpoints import transfer
from prefixq_engine.request import Miss
from tests.support.engines import complete, random_prompts, request
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import VOCABULARY, gguf_parts, hf_model, write_gguf
from tests.support.variants import kinds, seeds

pytestmark = pytest.mark.usefixtures("precision")
PREFIX = text("prefix", 900)


@pytest.fixture
def site(model, precision, tmp_path):
    """With one checkpoint, and a fresh engine."""
    site = Site(model, tmp_path)
    site.restart().run(with_endings(PREFIX, 0, 1))
    return site.restart()


@kinds(quick="window")
def test_new_endings_behind_six_thousand_tokens_compute_only_themselves(model, tmp_path):
    site, prefix = Site(model, tmp_path), text(0, 6000)
    assert site.restart().run(with_endings(prefix, 0, 1, 2, 3)) == 6080
    first = site.answers[0]
    assert site.restart().run(with_endings(prefix, 4, 5, 6, 7)) == 80
    assert sorted(answer.restored_tokens for answer in site.answers) == [0, 0, 0, 6000]
    assert site.restart().run(with_endings(prefix, 0, 8), check=True) == 40
    assert site.answers[0].tokens == first.tokens
    assert site.lengths() == [6000 - 48, 6000]


def test_a_chance_match_of_todays_endings_costs_tomorrows_little(model, tmp_path):
    site, prefix = Site(model, tmp_path), text(0, 3000)
    site.restart().run(with_endings([*prefix, 5, 5], 0, 1, 2, 3))
    assert site.restart().run(with_endings(prefix, 4, 5, 6, 7), check=True) == 80 + 46


def test_reading_ahead_never_evicts_what_it_has_read(model, tmp_path):
    site, documents = Site(model, tmp_path), [text(seed, 600) for seed in range(12)]
    site.restart().run([request(2 * n + k, [*document, k]) for n, document in enumerate(documents) for k in (0, 1)])
    site.restart(pools=(4000, 12), prefill_tokens=32)
    assert site.run([request(n, document + text(99, 300)) for n, document in enumerate(documents)]) == 12 * 300


def test_a_shorter_checkpoint_serves_when_the_longest_is_damaged(site):
    before, document = set(site.files()), PREFIX + text(1, 900)
    site.run(with_endings(document, 0, 1))
    for path in set(site.files()) - before:
        path.unlink()
    assert site.restart().run(with_endings(document, 2), check=True) == 920


@pytest.mark.parametrize("length", [512, 513, 767, 768, 769])
def test_an_identical_prompt_computes_its_last_token_afresh(model, tmp_path, length):
    site, twice = Site(model, tmp_path, least_tokens=500), [request(key, PREFIX[:length]) for key in (0, 1)]
    site.restart().run(twice)
    assert site.restart().run(twice[:1], check=True) == 1


@seeds(6, quick=1)
def test_restored_equals_cold_for_any_tree_and_memory(model, tmp_path, seed):
    rng, site = random.Random(seed), Site(model, tmp_path, least_tokens=40)
    prompts = random_prompts(rng, 14, VOCABULARY, longest_branch=400)
    longest, restored = max(map(len, prompts)) + 4, 0
    for pools in ((9 * longest, 50), (longest, 2), (2 * longest, 6)):
        site.restart(pools=pools, prefill_tokens=rng.choice([64, 512]))
        site.run([request(*each) for each in enumerate(prompts) if rng.random() < 0.8], check=True)
        restored += sum(answer.restored_tokens for answer in site.answers)
    assert restored


def test_a_prefix_that_memory_has_evicted_comes_back_from_its_checkpoint(site):
    site.restart(pools=(1000, 8))
    for prefix, tokens in ((PREFIX, 20), (text(1, 970), 990), (PREFIX, 20)):
        assert site.run(with_endings(prefix, 2)) == tokens


def test_only_the_blocks_that_memory_lacks_are_read(site):
    document = PREFIX + text(1, 900)
    site.run(with_endings(document, 0, 1))
    site.restart().run(with_endings(PREFIX, 2))
    first = site.engine.checkpoints.stats.bytes["read"]
    assert site.run(with_endings(document, 2), check=True) == 20
    assert site.answers[0].restored_tokens == 900
    assert site.engine.checkpoints.stats.bytes["read"] < 2.3 * first


def test_full_attention_reuses_the_blocks_of_a_checkpoint_that_it_leaves_early(site, kind):
    assert site.run(with_endings(PREFIX[:800], 2), check=True) == (820 - 768 if kind == "full" else 820)


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-100]),
    "altered": lambda path, other: path.write_bytes(flip(path.read_bytes(), -1000)),
    "deleted": lambda path, other: path.unlink(),
    "empty": lambda path, other: path.write_bytes(b""),
    "version": lambda path, other: path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"9"')),
    "shapes": lambda path, other: path.write_bytes(path.read_bytes().replace(b'"shape":[2,', b'"shape":[1,')),
    "another's": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_is_a_counted_miss_that_the_next_write_repairs(site, kind, damage, caplog):
    files = site.files()
    at = list(DAMAGE).index(damage) % len(files)
    lost = 900 - 768 if kind == "full" and b'"stop":"900"' in files[at].read_bytes() else 900  # Blocks alone serve it.
    DAMAGE[damage](files[at], files[at - 1])
    assert site.run(with_endings(PREFIX, 2), check=True) == lost + 20
    assert site.answers[0].missed == {Miss.CHECKPOINT_FAILED: lost}
    assert (site.counted("read", "rejected"), site.counted("write", "ok")) == (1, 1)
    assert "was not read" in caplog.text
    assert site.run(with_endings(PREFIX, 3)) == 20
    assert site.restart().run(with_endings(PREFIX, 4), check=True) == 20


def test_one_write_repairs_a_checkpoint_whose_parts_are_all_damaged(site):
    for path in site.files():
        path.write_bytes(b"")
    assert site.run(with_endings(PREFIX, 2, 3)) == 940
    assert site.restart().run(with_endings(PREFIX, 4), check=True) == 20


def test_a_store_that_is_wiped_under_a_running_engine_fills_again(site):
    site.run(with_endings(text(1, 900), 0))
    shutil.rmtree(site.folder / "checkpoints")
    assert site.run(with_endings(PREFIX, 2)) == 920
    assert site.restart().run(with_endings(PREFIX, 3), check=True) == 20


def test_another_model_under_the_same_path_is_a_miss(tmp_path):
    site = Site(write_gguf(tmp_path / "model.gguf", *gguf_parts(hf_model("llama"))), tmp_path)
    site.restart().run(with_endings(PREFIX, 0, 1))
    write_gguf(site.model, *gguf_parts(hf_model("llama", seed=1)))
    assert site.restart().run(with_endings(PREFIX, 2), check=True) == 920


def test_another_salt_is_a_miss_and_opting_out_neither_reads_nor_writes(site):
    assert site.run(with_endings(PREFIX, 2, salt="other")) == 920
    assert site.run(with_endings(PREFIX, 2, 3, salt=None) + with_endings(text(1, 900), 4, 5, salt=None)) == 4 * 920
    assert (site.counted("read", "ok"), site.lengths()) == (0, [900])


def test_other_jobs_run_during_a_read_and_one_that_hangs_is_given_up_without_a_trace(site, monkeypatch):
    released, read = threading.Event(), site.store.read
    site.store.read = lambda part: released.wait(60) and read(part)
    site.engine.submit([*with_endings(PREFIX, 2), request(9, text(9, 50))])
    while not (done := site.engine.step()):
        pass
    assert [answer.key for answer in done] == [9]

    monkeypatch.setattr(transfer, "STALL_SECONDS", -1)
    assert complete(site.engine, []) == []
    assert site.counted("read", "failed") == 1
    released.set()  # The late bytes must not land in slots that are in use again.
    assert site.run(with_endings(PREFIX, 3), check=True) == 20


def test_a_job_that_is_cancelled_during_its_read_leaks_nothing(site):
    site.engine.submit(with_endings(PREFIX, 2))
    while site.engine.cache.pool.free == site.engine.cache.pool.capacity:
        site.engine.step()
    site.engine.cancel([2])
    assert site.run(with_endings(PREFIX, 3), check=True) == 20


def test_a_part_is_a_safetensors_file(site):
    stops = set()
    for path in site.files():
        with safe_open(path, "numpy") as file:
            start, stop = (int(file.metadata()[name]) for name in ("start", "stop"))
            assert stop - start in [file.get_tensor(name).shape[1] for name in file.keys()]  # noqa: SIM118
            stops.add(stop)
    assert stops == {256, 512, 768, 900}
