"""Which requests are identical, and what reuse leaves as it was."""

import threading
from dataclasses import replace

import pytest
from sqlalchemy import event

from prefixq.store import answers, leases, models
from prefixq_engine.numerics import Numerics
from prefixq_engine.settings import EngineSettings
from prefixq_worker.inference import answer_reuse
from prefixq_worker.inference.settings import WorkerSettings
from prefixq_worker.inference.worker import start_worker
from tests.support.engines import load
from tests.support.pipeline import Pipeline

REUSE = {"reuse_answers": True, "temperature": 0, "max_tokens": 3, "return_token_ids": True}
MODEL = models.ModelInfo("m", "f", 4096, 16, {})


@pytest.fixture
def pipeline(queue, llama):
    return Pipeline(queue, load(llama, dtype="auto"))


def ask(pipeline, prompt=(5, 6, 7), **options):
    pipeline.queue.add_batch([list(prompt)], **REUSE | options)
    pipeline.finish()
    return pipeline.queue.column("response")[-1]


def is_reused(pipeline, *prompt, **options):
    return ask(pipeline, *prompt, **options)["usage"].get("reused", False)


def worker_of(queue, engine, **changes):
    queue.model_pk = queue.do(models.publish, "", replace(MODEL, **changes))
    return Pipeline(queue, engine)


def test_only_an_identical_request_gets_the_answer(pipeline):
    others = [
        {},
        {"prompt": (5, 6, 8)},
        {"tenant": "other"},
        {"cache_salt": "s"},
        {"n": 2},
        {"top_logprobs": 1},
        {"stop": ["zzz"]},
        {"temperature": 1, "seed": 0},
        {"temperature": 1, "seed": 1},
        {"prompt_lengths": [1, 2]},
        {"prompt_lengths": [2, 1]},
        {"echo": [None]},
        {"echo": [None], "max_tokens": 0},
    ]
    assert [is_reused(pipeline, **options) for options in others] == [False] * len(others)
    assert [is_reused(pipeline, **options) for options in others] == [True] * len(others)


@pytest.mark.parametrize("options", [{"reuse_answers": False}, {"cache_prompt": False}, {"temperature": 1}])
def test_a_request_that_may_not_reuse_neither_gets_an_answer_nor_stores_one_nor_looks_for_one(pipeline, options):
    ask(pipeline)
    pipeline.rounds(2)
    statements = []
    with pipeline.queue.database.read() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda _, __, sql, *___: statements.append(sql))
    assert not is_reused(pipeline, **options)
    assert not is_reused(pipeline, **options)
    assert not [sql for sql in statements if 'answers."key"' in sql or "INTO answers" in sql or "INTO first" in sql]
    assert pipeline.queue.do(answers.amount).answers == 1


def test_an_answer_serves_every_max_tokens_that_would_give_it(pipeline):
    (end, *_) = pipeline.engine.tokenizer.end_tokens
    ending = {"logit_bias": {"20": 100, str(end): 93}, "frequency_penalty": 2, "n": 2, "temperature": 1, "seed": 3}
    lengths = [len(choice["token_ids"]) for choice in ask(pipeline, max_tokens=12, **ending)["choices"]]
    longest = max(lengths)
    assert 2 < longest < 12

    for max_tokens in (None, 500, longest, longest - 1, longest - 2):
        answer = ask(pipeline, max_tokens=max_tokens, **ending)
        fresh = ask(pipeline, max_tokens=max_tokens, reuse_answers=False, **ending)
        assert answer["choices"] == fresh["choices"]
        assert answer["usage"].get("reused", False) == (max_tokens is None or max_tokens >= longest)
    assert is_reused(pipeline, max_tokens=longest - 1, **ending)
    assert ask(pipeline, max_tokens=5000, **ending)["error"]["code"] == "context_length_exceeded"


def test_a_default_max_tokens_that_has_grown_redoes_a_cut_off_answer(queue, pipeline):
    default = {"max_tokens": None, "ignore_eos": True}
    narrow = worker_of(queue, pipeline.engine, context_length=8)
    assert ask(narrow, **default)["usage"]["completion_tokens"] == 5
    assert is_reused(narrow, max_tokens=5, ignore_eos=True)
    assert ask(worker_of(queue, pipeline.engine), **default)["usage"]["completion_tokens"] == 16


def test_an_answer_follows_its_model_file_and_numerics_but_not_its_name(queue, pipeline, llama):
    first = ask(pipeline)
    assert ask(worker_of(queue, load(llama, dtype="float32")))["numerics"] == "v1-float32"
    assert not is_reused(worker_of(queue, pipeline.engine, fingerprint="g"))
    renamed = ask(worker_of(queue, pipeline.engine, name="renamed"))
    assert (renamed["model"], renamed["numerics"], renamed["usage"]["reused"]) == ("renamed", first["numerics"], True)


def test_an_inexact_answer_is_not_stored(queue, pipeline, monkeypatch):
    name = Numerics.name
    monkeypatch.setattr(Numerics, "name", lambda self, inexact: name(self, inexact=True))
    queue.add_batch([[5, 6, 7]] * 3, **REUSE)
    pipeline.finish()
    assert all(response["numerics"].endswith("-inexact") for response in queue.column("response"))
    assert queue.do(answers.amount).answers == 0


def test_large_answers_are_read_a_few_at_a_time_and_huge_ones_are_not_stored(queue, pipeline, monkeypatch):
    ask(pipeline)
    size = queue.do(answers.amount).bytes
    monkeypatch.setattr(answer_reuse, "REUSED_BYTES", 2 * size)
    monkeypatch.setattr(answers, "MAX_ANSWER_BYTES", size)
    queue.add_batch([[5, 6, 7]] * 5, **REUSE)
    pipeline.rounds()
    assert queue.column("status")[1:] == ["completed"] * 2 + ["queued"] * 3
    assert [is_reused(pipeline, n=2) for _ in range(2)] == [False, False]


def test_a_tenant_whose_jobs_use_no_tokens_does_not_keep_the_others_waiting(queue, pipeline):
    ask(pipeline, tenant="b")
    ask(pipeline, tenant="a", max_tokens=1)
    queue.add_batch([[5, 6, 7]] * 300, "a", **REUSE | {"max_tokens": 1})
    queue.add_batch([[5, 9]], "b", max_tokens=50, ignore_eos=True)
    pipeline.rounds(2)
    assert queue.column("status")[-1] == "running"
    assert "queued" in queue.column("status")


def test_a_worker_is_not_idle_while_stored_answers_are_queued(queue, pipeline):
    ask(pipeline)
    queue.add_batch([[5, 6, 7]] * 400, **REUSE)
    settings = WorkerSettings(EngineSettings(), checkpoints=None, lease_seconds=600, stall_seconds=600)
    queue.do(leases.revoke, pipeline.database.lease.pk, crashed=False)
    worker = start_worker(queue.database, pipeline.engine, queue.model_pk, settings, lambda: None)
    try:
        worker.run(threading.Event(), until_idle=True)
        assert set(queue.column("status")) == {"completed"}
    finally:
        worker.close()
