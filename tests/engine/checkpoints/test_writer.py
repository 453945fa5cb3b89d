"""What is written, and what a store does when it is full, broken or shared."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from prefixq.store import checkpoints
from prefixq.store.folder import LocalFolder
from prefixq.store.schema import checkpoint_parts
from tests.support.engines import complete, request
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import IM_END, IM_START, hf_tokenizer
from tests.support.variants import kinds

pytestmark = pytest.mark.usefixtures("precision")


@pytest.fixture
def block_bytes(precision):
    return 256 * (512 if precision == "float32" else 256)


def chat(*texts):
    header = [IM_START, *hf_tokenizer().encode("user\n").ids]
    return [token for each in texts for token in (*header, *each, IM_END)] + header


def test_texts_with_common_openings_write_one_checkpoint_at_their_instructions(model, tmp_path):
    site, rubric = Site(model, tmp_path).restart(), text(0, 600)
    openings = [[first, *text(first, 5)] for first in range(9, 14)]
    for claim in range(4):
        site.run([request(n, rubric + openings[n % 5] + text(f"{claim} {n}", 8), 1) for n in range(250)])
    assert site.lengths() == [600]


def test_a_prefix_must_be_shared_and_save_512_tokens_beyond_the_nearest_checkpoint(model, tmp_path):
    site, prefix = Site(model, tmp_path).restart(), text(0, 1400)
    site.run([*with_endings(text(1, 511), 0, 1), request(2, chat(text(2, 2000)))])
    assert site.lengths() == []
    for length in (512, 1000, 1024):
        site.run(with_endings(prefix[:length], 0, 1))
    assert site.lengths() == [512, 1024]


def test_a_system_prompt_and_a_long_conversations_end_are_written_at_first_sight(model, tmp_path):
    site, messages = Site(model, tmp_path), [text(0, 700), text(1, 50), text(2, 600), text(3, 50)]
    site.restart().run([request(0, chat(*messages[:2]))])
    assert site.lengths() == [len(chat(messages[0]))]
    site.run([request(0, chat(*messages))])
    following = chat(*messages, text(4, 30))
    assert site.restart().run([request(0, following)], check=True) <= len(following) - len(chat(*messages)) + 1


def test_long_tickets_behind_worked_examples_are_no_conversations(llama, tmp_path):
    site, examples = Site(llama, tmp_path).restart(), [text(seed, 200) for seed in range(3)]
    site.run([request(n, chat(*examples, [9 + n, *text(n, 600)])) for n in range(5)])
    assert site.lengths() == [len(chat(*examples))]


def test_a_slow_store_never_holds_the_engine_and_never_gets_memory_that_was_reused(model, tmp_path):
    site, released = Site(model, tmp_path).restart(pools=(1000, 8)), threading.Event()
    write = site.store.write
    site.store.write = lambda *arguments: released.wait(60) and write(*arguments)
    complete(site.engine, with_endings(text(0, 900), 0, 1))
    complete(site.engine, with_endings(text(1, 900), 0, 1))
    released.set()
    site.engine.flush()
    assert (site.counted("write", "dropped"), site.counted("write", "ok")) == (1, 1)
    assert site.restart().run(with_endings(text(0, 900), 2) + with_endings(text(1, 900), 3), check=True) == 940


def test_eviction_takes_the_least_recently_used_and_spares_shared_blocks(llama, block_bytes, tmp_path):
    site, system = Site(llama, tmp_path, budget=9 * block_bytes), text(0, 300)
    documents = [system + text(seed, 500) for seed in (1, 2, 3, 4)]
    for document in (*documents[:3], documents[0], documents[3]):
        site.restart().run(with_endings(document, 0, 1))
        site.wait(100)
        assert sum(path.stat().st_size for path in site.files()) <= site.settings.budget
    costs = [site.restart().run(with_endings(document, 2), check=True) for document in documents]
    assert (costs[0], costs[2:]) == (20, [20, 20])
    assert 20 < costs[1] <= 820 - 256


def test_what_was_just_used_is_not_evicted_so_a_full_store_refuses_the_write(llama, block_bytes, tmp_path, caplog):
    site = Site(llama, tmp_path, budget=4 * block_bytes).restart()
    for seed in (0, 1):
        site.run(with_endings(text(seed, 800 + seed), 0, 1))
    assert (site.lengths(), site.counted("write", "full")) == ([800], 1)
    assert "--checkpoint-size" in caplog.text


@pytest.mark.parametrize("fault", ["disk full", "cannot be written"])
def test_jobs_finish_and_a_warning_says_so_if_the_store_fails(llama, tmp_path, fault, caplog, monkeypatch):
    if fault == "disk full":
        monkeypatch.setattr(LocalFolder, "SPARED_BYTES", 1 << 60)
    else:
        (tmp_path / "checkpoints").write_text("A file, since root may write to any folder.")
    site = Site(llama, tmp_path).restart()
    assert site.run(with_endings(text(0, 900), 0, 1), check=True) == 940
    assert site.counted("write", "failed") == 1
    with site.database.read() as connection:
        assert connection.execute(select(checkpoint_parts)).all() == []
    assert "was not written" in caplog.text


def test_the_sweep_removes_the_old_and_orphans_and_nothing_else(llama, tmp_path):
    site = Site(llama, tmp_path, max_age=1000).restart()
    site.run(with_endings(text(0, 600), 0, 1))
    site.wait(600)
    site.run(with_endings(text(0, 600)[:300] + text(1, 600), 0, 1))
    site.wait(600)
    (tmp_path / "other").mkdir()
    other = Site(llama, tmp_path / "other", url=site.settings.url).restart()
    kept = set(site.files())
    other.run(with_endings(text(2, 600), 0, 1))
    folder = kept.pop().parent
    for name in (f"{'0' * 64}.safetensors", ".old.partial", ".new.partial", "notes.txt"):
        (folder / name).write_text("x")
    os.utime(folder / ".old.partial", (0, 0))

    site.store.sweep()
    assert site.lengths() == [900]
    others = {path.name for path in folder.iterdir()} - {f"{row.key}.safetensors" for row in site.store.rows()}
    assert others == {".new.partial", "notes.txt", "store-id"}
    assert site.restart().run(with_endings(text(0, 600)[:300] + text(1, 600), 2)) == 20
    assert other.restart().run(with_endings(text(2, 600), 2)) == 20


@kinds(quick="recurrent")
def test_two_workers_write_read_and_evict_the_same_prefixes_at_once(model, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "GRACE_SECONDS", 0.05)
    sites = [Site(model, tmp_path, budget=6 * block_bytes) for _ in range(2)]

    def work(site):
        restored = 0
        for seed in (1, 1, 2, 2, 3, 3, 4, 4, 1, 1):
            site.restart().run(with_endings(text(0, 260) + text(seed, 300), 0, 1), check=True)
            site.store.sweep()
            restored += sum(answer.restored_tokens for answer in site.answers)
        return restored

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, sites))
    assert sum(path.stat().st_size for path in sites[0].files()) <= 6 * block_bytes
