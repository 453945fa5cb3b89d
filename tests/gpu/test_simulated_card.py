"""The benchmark against a simulated GPU. Its times are not asserted."""

import re
from unittest.mock import Mock

import pytest

from benchmarks.gpu_check.shapes import REAL, Sizes
from benchmarks.simulated_card import __main__ as command
from benchmarks.simulated_card import card


def test_the_card_queues_steps_and_counts_neither_gaps_nor_padding_as_busy(monkeypatch):
    monkeypatch.setattr(card, "time", Mock(monotonic=Mock(side_effect=[100, 101, 116])))
    clock = card.Clock(lambda rows: rows)
    clock.run(4, 4)
    clock.run(6, 8)  # It waits for the first, and ends at 112.
    clock.run(4, 4)
    assert (clock.seconds, clock.busy, clock.padding) == (20, 0.7, 0.1)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_nearly_all_steps_use_a_graph_and_a_miss_fails_the_command(architecture, monkeypatch, capsys):
    monkeypatch.setitem(REAL, "small", Sizes(architecture, vocabulary=2000))
    monkeypatch.setattr(command, "LEAST_BUSY", 1.01)
    monkeypatch.setattr(command, "h100_seconds", lambda rows: rows * 1e-9)
    assert command.main(["--shape", "small", "--scale", "5", "--workloads", "varied", "schema"]) == 1
    printed = capsys.readouterr().out
    counts = re.findall(r"simulated GPU .* (\d+) of (\d+) steps use a graph  MISSED", printed)
    assert len(counts) == 2
    assert all(int(with_graph) >= 0.9 * int(steps) > 0 for with_graph, steps in counts)
