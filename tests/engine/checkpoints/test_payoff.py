"""Once a device's steps are counted, only checkpoints that restore faster than they prefill are written and read."""

import logging
import threading
from functools import partial

import pytest

from prefixq_engine.checkpoints import checkpoints, payoff
from prefixq_engine.checkpoints.payoff import FIRST_BURST_BYTES, FORGET_SECONDS, PROBE_SECONDS, Payoff
from tests.support.engines import complete
from tests.support.stores import Site, text, with_endings

GB = 10**9
TOKENS = 10_000
"""They prefill in one second, in the tests without an engine."""
SLOW = 1
FAST = 10**15
"""In bytes a second, beside which no real transfer's rate matters."""


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Engines take it too."""
    clock = Clock()
    monkeypatch.setattr(checkpoints, "Payoff", partial(Payoff, clock))
    return clock


@pytest.fixture
def rates(clock):
    rates = Payoff(clock)
    rates.count_step(TOKENS, 1)
    return rates


def measured(site, bytes_a_second):
    """As if its engine had run on a GPU for a while, beside a store of this rate."""
    site.engine.checkpoints.count_step(4096, 0.1)
    for _ in range(payoff.RECENT_TRANSFERS):
        site.engine.checkpoints.payoff.reads.count(bytes_a_second, 1)
    return site


def test_everything_pays_until_a_large_step_is_counted(clock):
    rates = Payoff(clock)
    rates.reads.count(SLOW, 1)
    rates.count_step(256, 0.001)
    assert rates.should_read(TOKENS, GB)
    assert rates.should_write(TOKENS, GB, pending_bytes=100 * GB)


@pytest.mark.parametrize(("size", "read", "written"), [(0.49, True, True), (0.51, True, False), (1.01, False, False)])
def test_a_read_must_be_faster_than_prefill_and_a_write_must_restore_twice_as_fast(rates, size, read, written):
    rates.reads.count(GB, 1)
    assert rates.should_read(TOKENS, size * GB) == read
    assert rates.should_write(TOKENS, size * GB, pending_bytes=0) == written


def test_the_rate_of_writes_stands_in_until_a_read_is_measured(rates):
    rates.writes.count(GB, 10)
    assert not rates.should_write(TOKENS, GB, pending_bytes=0)
    rates.reads.count(GB, 0.1)
    assert rates.should_write(TOKENS, GB, pending_bytes=0)


def test_little_waits_to_be_written_until_the_stores_rate_is_known(rates):
    assert rates.should_write(TOKENS, 2 * FIRST_BURST_BYTES, pending_bytes=0)
    assert rates.should_write(TOKENS, 1, pending_bytes=FIRST_BURST_BYTES - 1)
    assert not rates.should_write(TOKENS, 2, pending_bytes=FIRST_BURST_BYTES - 1)


def test_one_slow_step_or_transfer_changes_nothing(rates):
    rates.count_step(TOKENS, 1000)
    rates.reads.count(GB, 1)
    rates.reads.count(GB, 1000)
    assert rates.should_read(TOKENS, GB // 2)
    assert not rates.should_read(TOKENS, 2 * GB)


@pytest.mark.parametrize(("size", "wait"), [(2 * GB, PROBE_SECONDS), (10 * GB, 200)])
def test_a_slow_store_is_measured_again_for_at_most_a_twentieth_of_the_time(rates, clock, size, wait):
    rates.reads.count(GB, 1)
    clock.now = wait - 1
    assert not rates.should_read(TOKENS, size)
    assert not rates.should_write(TOKENS, size, pending_bytes=0)
    clock.now = wait
    assert rates.should_read(TOKENS, size)
    assert rates.should_write(TOKENS, size, pending_bytes=0)
    assert not rates.should_write(TOKENS, size, pending_bytes=1)
    rates.reads.count(size, size / GB)
    assert not rates.should_read(TOKENS, size)


def test_old_transfers_are_forgotten(rates, clock):
    rates.reads.count(SLOW, 1)
    clock.now = FORGET_SECONDS - 1
    assert not rates.should_read(TOKENS, GB)
    clock.now = FORGET_SECONDS
    assert rates.should_read(TOKENS, GB)


def test_a_slow_store_is_neither_written_nor_read_and_each_skip_counts_once(model, tmp_path, clock, caplog):
    caplog.set_level(logging.INFO, "prefixq_engine")
    site = Site(model, tmp_path)
    requests = with_endings(text(0, 600), 0, 1, 2)
    measured(site.restart(), SLOW).run(requests)
    assert site.lengths() == []
    assert site.engine.checkpoints.stats.outcomes == {("write", "skipped"): 1}
    [record] = [each for each in caplog.records if "checkpoint" in each.message]
    assert record.levelname == "INFO"
    assert "600 tokens prefill in 0.015 s at 40,960 tokens/s" in record.message

    measured(site.restart(), FAST).run(requests)
    assert site.lengths() == [600]
    assert measured(site.restart(), SLOW).run(requests, check=True) == 600 + 3 * 20
    assert site.engine.checkpoints.stats.outcomes == {("read", "skipped"): 1}
    assert measured(site.restart(), FAST).run(requests) == 3 * 20


def test_a_cpu_skips_nothing_and_real_transfers_are_measured(llama, tmp_path, clock):
    site = Site(llama, tmp_path)
    for direction in ("write", "read"):
        rates = site.restart().engine.checkpoints.payoff
        rates.reads.count(SLOW, 1)
        site.run(with_endings(text(0, 600), 0, 1))
        assert site.engine.checkpoints.stats.outcomes == {(direction, "ok"): 1}
        assert getattr(rates, f"{direction}s").current() > SLOW


def test_a_burst_of_prefixes_waits_for_the_first_write_to_measure_the_store(llama, tmp_path, clock, monkeypatch):
    site = Site(llama, tmp_path).restart()
    monkeypatch.setattr(payoff, "FIRST_BURST_BYTES", 2 * 600 * site.engine.cache.needs.token_bytes)
    released = threading.Event()
    write = site.store.write
    site.store.write = lambda *arguments: released.wait(60) and write(*arguments)
    site.engine.checkpoints.count_step(4096, 0.1)
    for seed in range(5):
        complete(site.engine, with_endings(text(seed, 600), 0, 1))
    released.set()
    site.engine.flush()
    assert site.engine.checkpoints.stats.outcomes == {("write", "ok"): 2, ("write", "skipped"): 3}


def test_a_measurement_of_restoring_can_ask_for_every_transfer(llama, tmp_path, clock):
    site = Site(llama, tmp_path).restart()
    site.engine.checkpoints.skip_nothing()
    measured(site, SLOW).run(with_endings(text(0, 600), 0, 1))
    assert site.lengths() == [600]
