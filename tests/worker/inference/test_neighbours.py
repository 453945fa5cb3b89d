"""No job holds a worker for others, from the queue to the step."""

from collections import Counter

import pytest
from sqlalchemy import update

from prefixq.store import schema
from prefixq.store.database import Database, default_url
from prefixq_engine.request import Sampling
from tests.support.engines import complete, load, request, trie_size
from tests.support.pipeline import Pipeline
from tests.support.planning import sequences_of
from tests.support.queues import Queue
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import IM_END, write_parrot

SAMPLED = {"temperature": 1.0, "seed": 1, "ignore_eos": True, "top_logprobs": 1}
HOGS = {
    "n=128": (text(0, 20), {"n": 128, "max_tokens": 12}),
    "1,024 prompts": (text(0, 4096), {"prompt_lengths": [4] * 1024, "max_tokens": 2}),
    "a long prefill": (text(0, 3000), {"max_tokens": 3}),
    "30,000 tokens": (text(0, 30_000), {"max_tokens": 3}),
}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def queue(request, tmp_path):
    on_sqlite = request.param == "sqlite"
    database = Database(default_url(tmp_path) if on_sqlite else request.getfixturevalue("postgres").new_database())
    database.migrate()
    queue = Queue(database)
    queue.execute(update(schema.models).values(context_length=32_768))
    yield queue
    database.close()


@pytest.mark.parametrize(("priority", "tenant"), [(101, "default"), (0, "other")], ids=["urgent", "another tenant"])
@pytest.mark.parametrize("hog", [*list(HOGS)[:3], pytest.param("30,000 tokens", marks=pytest.mark.slow)])
def test_a_job_starts_within_three_steps_of_its_claim_and_changes_no_bit(queue, llama, hog, priority, tenant):
    pipeline, (tokens, options) = Pipeline(queue, load(llama, dtype="auto")), HOGS[hog]
    queue.add_batch([tokens], cache_salt="alone", **options, **SAMPLED)
    pipeline.finish()

    queue.add_batch([tokens], cache_salt="overtaken", **options, **SAMPLED)
    pipeline.rounds(2)
    batch = queue.add_batch([text(1, 30)], tenant, max_tokens=1)
    queue.execute(update(schema.jobs).where(schema.jobs.c.batch_pk == batch.pk).values(priority=priority))
    pipeline.database_round()
    assert queue.column("status")[1:] == ["running", "running"]
    pipeline.engine_round(3)
    pipeline.database_round()
    assert queue.column("status")[1:] == ["running", "completed"]

    pipeline.finish()
    alone, overtaken, _ = (response["choices"] for response in queue.column("response"))
    assert overtaken == alone
    assert pipeline.engine.discarded_tokens == 0


def test_tenants_get_equal_tokens_whatever_they_allow_and_however_large_their_jobs(queue, tmp_path):
    """Every answer has four tokens."""
    parrot = write_parrot(tmp_path / "parrot.gguf", {50: 51, 51: 52, 52: 53, 53: IM_END})
    pipeline = Pipeline(queue, load(parrot, sequences=16, prefill_tokens=128))
    queue.add_batch([[*text(seed, 9), 50] for seed in range(900)], "ann", max_tokens=4096, temperature=0)
    queue.add_batch([[*text(seed, 49), 50] for seed in range(300)], "bob", max_tokens=16, temperature=0)
    several = [[token for part in range(8) for token in [*text(8 * seed + part, 9), 50]] for seed in range(100)]
    queue.add_batch(several, "cy", max_tokens=16, temperature=0, prompt_lengths=[10] * 8)
    scheduler, used = pipeline.engine._scheduler, Counter()

    def plan_and_count(*given, plan=scheduler.plan):
        pieces = plan(*given)
        for piece, sequence in zip(pieces, sequences_of(scheduler, pieces), strict=True):
            used[sequence.party.tenant] += piece.rows
        return pieces

    scheduler.plan = plan_and_count
    pipeline.rounds(150)
    assert len(used) == 3
    assert max(used.values()) <= 1.1 * min(used.values())


def test_one_tenant_alone_computes_hardly_more_than_the_optimum(queue, tiny):
    pipeline = Pipeline(queue, load(tiny("qwen3_5_text"), pools=(2000, 12)))
    prompts = [[*text(0, 100), *text(1 + number % 20, 70), *text(99 + number, 5)] for number in range(300)]
    queue.add_batch(prompts, max_tokens=1)
    pipeline.finish()
    assert pipeline.engine.computed_tokens <= trie_size(prompts) + 16 * len(prompts)


def test_an_urgent_request_gets_the_memory_for_its_checkpoint(llama, tmp_path):
    site, (urgent,) = Site(llama, tmp_path, least_tokens=200), with_endings(text(0, 300), 2, priority=1)
    site.restart().run(with_endings(text(0, 300), 0, 1))
    engine = site.restart(pools=(500, 0)).engine
    engine.submit([request(9, text(5, 300), 190, sampling=Sampling(1.0, seed=0), salt=None)])
    engine.step()
    engine.submit([urgent])
    while not (ended := engine.step()):
        pass
    assert (ended[0].key, ended[0].restored_tokens) == (2, 300)
    assert len(complete(engine, [request(20, [5], 1)])) == 1
