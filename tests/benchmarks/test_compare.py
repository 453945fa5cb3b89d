"""The comparison with peers gives each its best chance, and reports the fastest."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from benchmarks.compare import Result
from benchmarks.contenders import Run
from benchmarks.peer_settings import PeerSettings
from benchmarks.workloads import batch


def peer(name, calls, generated=1, **seconds_by_settings):
    def runner(settings, seconds):
        def run(lines, timeout):
            calls.append(settings)
            if timeout and seconds > timeout:
                raise TimeoutError
            return Run(seconds, 0, generated)

        return run

    runners = {settings: runner(settings, seconds) for settings, seconds in seconds_by_settings.items()}
    return SimpleNamespace(name=name, runners=lambda _: runners)


def test_only_settings_near_the_fastest_run_again_and_the_ratio_is_to_the_fastest():
    calls, result = [], Result(ours=[Run(5, 0, 1)])
    peers = [peer("first", calls, slow=30, slower=90), peer("second", calls, fast=10, near=12)]
    for _ in range(2):
        for each in peers:
            result.run_peer(each, "docqa", [], None, 1.5)
    assert calls == ["slow", "slower", "fast", "near", "fast", "near"]
    assert result.given_up == {("first", "slower"): 45}
    assert (result.fastest, result.ratio) == (("second", 10), 2)


def test_a_peer_that_does_other_work_is_not_compared():
    with pytest.raises(SystemExit, match="another number of tokens"):
        Result(ours=[Run(5, 0, 1)]).run_peer(peer("lazy", [], generated=0, only=1), "docqa", [], None, 2)


def test_a_pinned_slot_gets_all_questions_about_one_document():
    queues = PeerSettings(8, "", pin=True).queues(batch("docqa"))
    assert [[body["id_slot"] for body in queue] for queue in queues] == [[slot] * 8 for slot in range(8)]
    for queue in queues:
        assert len({body["messages"][1]["content"].partition("Question:")[0] for body in queue}) == 1


def test_a_transcripts_turns_are_sent_in_their_order():
    for queue in PeerSettings(6, "", pin=True).queues(batch("agent")):
        assert [len(later["messages"]) - len(earlier["messages"]) for earlier, later in pairwise(queue)] == [2] * 5
