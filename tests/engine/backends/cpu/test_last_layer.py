"""The last layer attends only for the rows that are sampled, and no answer changes a bit."""

import pytest

from prefixq_engine.backends.cpu.attention import CpuAttention
from prefixq_engine.backends.cpu.backend import CpuBackend
from tests.support.engines import assert_same_answer, complete, load
from tests.support.stores import text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, SHAPES
from tests.support.variants import slow_except


@pytest.mark.parametrize("name", slow_except(EVERY_ARCHITECTURE | SHAPES, ["llama", "cohere2", "qwen3_next"]))
def test_answers_are_those_of_a_last_layer_that_attends_for_every_row(name, tiny, monkeypatch):
    """Some steps sample no row, some a few, and some all."""
    requests = with_endings(text(0, 150), 0, 1, 2, max_tokens=3, logprobs=3)
    narrowing = complete(load(tiny(name), dtype="auto", device="cpu", prefill_tokens=64), requests)
    monkeypatch.setattr(CpuBackend, "narrows_last_attention", False)
    whole = complete(load(tiny(name), dtype="auto", device="cpu", prefill_tokens=64), requests)
    for answer, expected in zip(narrowing, whole, strict=True):
        assert_same_answer(answer, expected)


def test_the_last_layer_attends_for_one_row_of_a_prompt(llama, monkeypatch):
    engine, rows = load(llama, dtype="auto", device="cpu"), []
    attend = CpuAttention.attend

    def counted(self, pool, queries, *rest):
        rows.append(len(queries))
        return attend(self, pool, queries, *rest)

    monkeypatch.setattr(CpuAttention, "attend", counted)
    (request,) = with_endings(text(0, 150), 0, max_tokens=1)
    complete(engine, [request])
    assert (set(rows[:-1]), rows[-1]) == ({len(request.prompt)}, 1)
