"""What users do today, each request arriving only after the one before has finished: no fork is known ahead."""

import random
import subprocess
import sys

import pytest

from tests.support.engines import assert_same_answer, complete, computed, least_memory, load, request
from tests.support.tiny_models import IM_END, IM_START, STATE_KINDS, VOCABULARY
from tests.support.variants import kinds

pytestmark = pytest.mark.usefixtures("precision")


class Client:
    def __init__(self, path, memory=256 << 20, **options):
        self.engine, self._path, self._random = load(path, memory, **options), path, random.Random(0)
        self.answer = None

    def text(self, length):
        return self._random.choices(range(10, VOCABULARY), k=length)

    def header(self, role):
        return [IM_START, *self.engine.tokenizer.encode(f"{role}\n").tolist()]

    def message(self, role, text):
        return [*self.header(role), *text, IM_END, *self.engine.tokenizer.encode("\n").tolist()]

    def ask(self, prompt, max_tokens=2):
        """Returns the number of prompt tokens computed."""
        self._request, before = request(0, prompt, max_tokens), self.engine.computed_tokens
        (self.answer,) = complete(self.engine, [self._request])
        assert self.engine.computed_tokens - before == computed(self._request, self.answer) + max_tokens - 1
        return computed(self._request, self.answer)

    def assert_as_cold(self):
        assert_same_answer(self.answer, complete(load(self._path, reuse=False), [self._request])[0])


@kinds(quick="window")
def test_regenerate(model):
    client = Client(model)
    long, short = client.text(13_000), client.text(12)
    assert client.ask(long, 600) == 13_000
    first = client.answer
    assert client.ask(long, 40) == 1
    assert client.answer.tokens == first.tokens[:40]
    assert client.ask(short, 50) >= 11
    for _ in range(2):
        client.ask(client.text(700), 50)
        assert [client.ask(long), client.ask(short)] == [1, 1]


@pytest.mark.parametrize("answer_length", [1, 8, 600])
def test_next_turn(model, answer_length):
    client = Client(model)
    prompt = client.text(300)
    client.ask(prompt, answer_length)
    for new in (3, 40):
        prompt += client.answer.tokens + client.text(new)
        assert client.ask(prompt, 5) == new + 1
    client.assert_as_cold()


def test_moving_reminder(model):
    client = Client(model)
    reminder, history = client.text(300), client.message("system", client.text(900))
    changed_at = 0
    for _ in range(5):
        turn = client.text(150)
        prompt = history + client.message("user", turn + reminder) + client.header("assistant")
        assert client.ask(prompt, 20) <= len(prompt) - changed_at
        changed_at = len(history) + len(client.header("user"))
        history = history + client.message("user", turn) + client.message("assistant", client.answer.tokens[:2])
    client.assert_as_cold()


def test_a_turn_whose_template_drops_the_thinking_block_reuses_up_to_the_difference(model):
    client = Client(model)
    history = client.message("user", client.text(200)) + client.header("assistant")
    client.ask(history + client.engine.tokenizer.encode("<think>\n").tolist(), 60)
    assert client.ask(history + client.text(90)) == 90
    client.assert_as_cold()


@kinds(quick="recurrent")
def test_deep_edit_with_room_for_32_snapshots(model):
    client = Client(model, pools=(60_000, 32))
    history = []
    for _ in range(100):
        history += client.message("user", client.text(185)) + client.header("assistant")
        client.ask(history, 4)
        history += [*client.answer.tokens, IM_END]
    assert len(history) >= 20_000
    for share in (0.96, 0.5, 0.1):
        kept = round(len(history) * share)
        assert client.ask(history[:kept] + client.text(100)) <= 100 + 1500
    client.assert_as_cold()


@kinds(quick="recurrent")
def test_a_long_system_prompt_is_computed_once(model):
    client = Client(model)
    system = client.message("system", client.text(22_000)) + client.header("user")
    questions = [[first, *client.text(30)] for first in (10, 11, 12)]
    assert [client.ask(system + question) for question in questions] == [len(system) + 31, 31, 31]


def test_a_job_that_fits_only_if_snapshots_give_way_runs(model):
    memory = least_memory(model, lambda budget: budget.capacity >= 3000)
    client = Client(model, memory)
    assert client.ask(client.text(100)) == 100
    assert client.ask(client.text(2990), 10) == 2990
    client.assert_as_cold()


def test_the_cache_is_divided_anew_only_for_an_answer_that_does_grow_so_long(model):
    client = Client(model, least_memory(model, lambda budget: budget.capacity >= 700))
    prompt = client.text(40)
    client.ask(prompt)
    client.engine.submit([request(1, client.text(5), 690)])
    client.engine.step()
    client.engine.cancel([1])
    assert client.ask(prompt) == 1
    assert len(complete(client.engine, [request(1, client.text(5), 690)])[0].tokens) == 690


PEAK = """
import pathlib, sys
from tests.support.engines import complete, load, request
dtype, *paths = sys.argv[1:]
engines = [load(pathlib.Path(path), 64 << 20, dtype=dtype) for path in paths]
for length in (2_000, 30_000):
    for engine in engines:
        complete(engine, [request(0, [length % 7] * length, 1)])
        engine.reset()
    print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_long_prefills_working_memory_is_far_from_quadratic(tiny, precision, pytestconfig):
    command = [sys.executable, "-c", PEAK, precision, *map(tiny, STATE_KINDS.values())]
    output = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    short, long = (int(peak) * 1024 for peak in output.split())
    # The scores of one head would take 3.6 GB, and those of one chunk 245 MB.
    assert long - short < 100 << 20
