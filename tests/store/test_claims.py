import random
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import func, select, update

from prefixq.store import batches, claims, jobs, leases, results, schema, shares
from prefixq.store.results import Result
from prefixq_engine.tokens import common_length

DONE = Result("completed", 200, {}, prompt_tokens=10, cached_tokens=4, generated_tokens=1)


def tokens(job):
    return job.tokens.tolist()


def test_shared_text_is_stored_once_and_comes_back_whole(queue):
    prompts = [[*range(3000), ticket, ticket] for ticket in range(50)]
    queue.add_batch(prompts)
    assert (
        queue.do(lambda connection: connection.scalar(select(func.count()).select_from(schema.token_chunks))) == 23 + 1
    )
    assert [tokens(job) for job in queue.claim(queue.lease())] == prompts


def test_claims_keep_each_documents_questions_together_behind_a_long_system_prompt(queue):
    prompts = [[*range(4200), *[document] * 200, question] for document in range(30) for question in range(7)]
    random.Random(0).shuffle(prompts)
    queue.add_batch(prompts)
    lease = queue.lease()
    claimed = [[tokens(job)[4200] for job in claim] for claim in iter(lambda: queue.claim(lease, size=20), ())]
    assert sum(map(len, claimed)) == 210
    assert max(map(len, claimed)) <= 60
    assert all(claim.count(document) == 7 for claim in claimed for document in claim)


def test_a_claim_names_a_queued_job_for_each_place_where_any_part_from_it(queue):
    def prompt(topic, document, question):
        return [*range(640), *[topic] * 320, *[document] * 320, *[question] * 40]

    prompts = [prompt(t, d, q) for t in range(4) for d in range(3) for q in range(50)]
    random.Random(0).shuffle(prompts)
    queue.add_batch(prompts)
    claim = queue.do(claims.claim, queue.lease(), queue.model_pk, 10, idle=True)
    forks = {common_length(claim.jobs[0].tokens, other.first_prompt) for other in claim.relatives}
    assert forks == {640, 960, 1280}
    assert len(claim.relatives) <= 6


def test_the_oldest_job_goes_first_and_brings_its_kin_from_other_batches(queue):
    queue.add_batch([[1] * 64, [2] * 64])
    queue.add_batch([[3] * 64, [1] * 65])
    assert [tokens(job) for job in queue.claim(queue.lease(), size=2)] == [[1] * 64, [1] * 65]


def test_competing_workers_never_get_the_same_job_and_a_reader_misses_no_result(queue):
    batch = queue.add_batch([[at % 7] * 40 + [at] for at in range(300)])

    def work(lease):
        taken = []
        while len(queue.do(results.since, batch.pk, 0, 999)) < 300:
            claim = [job.pk for job in queue.claim(lease, size=5)]
            taken += claim
            queue.do(leases.commit, lease, dict.fromkeys(claim, DONE))
        return taken

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work, queue.lease()) for _ in range(3)]
        seen, cursor, last_look = [], 0, False
        while not last_look:
            last_look = all(worker.done() for worker in workers)
            with queue.database.read() as connection:
                for row in results.since(connection, batch.pk, cursor, 999):
                    seen.append(row.id)
                    cursor = row.result_number
            time.sleep(0.005)
    taken = [pk for worker in workers for pk in worker.result()]
    assert len(taken) == len(set(taken)) == len(seen) == len(set(seen)) == 300
    batch = queue.do(batches.by_key, batch.pk)
    assert (batch.completed, batch.prompt_tokens, batch.cached_tokens) == (300, 3000, 1200)


def test_a_result_is_refused_once_its_lease_has_expired_or_its_job_was_cancelled(queue):
    queue.add_batch([[1], [2]])
    stale = queue.lease()
    first, second = queue.claim(stale)
    queue.do(lambda connection: connection.execute(update(schema.leases).values(expires_at=0)))
    assert not queue.do(leases.renew, stale, 60)
    assert queue.do(leases.commit, stale, {first.pk: DONE}).job_pks == []

    assert queue.do(leases.expired, "") == [stale]
    queue.do(leases.revoke, stale, crashed=True)
    fresh = queue.lease()
    assert len(queue.claim(fresh)) == 2
    assert queue.do(leases.commit, stale, {first.pk: DONE}).job_pks == []
    queue.do(jobs.cancel, "default", second.id)
    assert queue.do(leases.held_jobs, fresh) == {first.pk}
    assert queue.do(leases.commit, fresh, {first.pk: DONE, second.pk: DONE}).job_pks == [first.pk]
    assert queue.do(leases.commit, fresh, {first.pk: DONE}).job_pks == []


def test_a_job_that_crashes_every_worker_fails_alone(queue):
    batch, lease, crashes, claims_made = queue.add_batch([[token] for token in range(100)]), queue.lease(), 0, 0
    while claim := queue.claim(lease):
        claims_made += 1
        if [66] in map(tokens, claim):
            queue.do(leases.revoke, lease, crashed=True)
            lease, crashes = queue.lease(), crashes + 1
        else:
            queue.do(leases.commit, lease, {job.pk: DONE for job in claim})
    outputs = queue.do(lambda connection: list(jobs.outputs(connection, batch.pk)))
    assert [job.status for job in outputs] == ["completed"] * 66 + ["failed"] + ["completed"] * 33
    assert outputs[66].error["code"] == "worker_crashed"
    assert (crashes, claims_made) == (6, 19)


def test_tenants_take_turns_by_the_tokens_that_they_have_used(queue):
    lease, used = queue.lease(), {"long": 1000, "short": 250}

    def turn():
        (tenant,) = {job.tenant for job in queue.claim(lease, size=4)}
        queue.do(shares.charge, queue.model_pk, {tenant: used[tenant]})
        return tenant

    queue.add_batch([[at] for at in range(100)], "long", max_tokens=1)
    for _ in range(5):  # Being alone costs nothing later, but for the last claim.
        turn()
    queue.add_batch([[at] for at in range(100)], "short", max_tokens=4096)
    turns = [turn() for _ in range(14)]
    assert (turns.count("long"), turns.count("short")) == (2, 12)


def test_a_claim_is_bounded_in_bytes_and_takes_at_least_one_job(queue, monkeypatch):
    monkeypatch.setattr(claims, "CLAIM_BYTES", 10_000)
    queue.add_batch([[5] * 1000] * 4)
    queue.add_batch([[6]] * 2, grammar="x" * 1250)
    lease = queue.lease()
    sizes = [[job.size // 2000 * 2 for job in queue.claim(lease)] for _ in range(3)]
    assert sizes == [[4, 4, 4], [4, 20], [20]]


def test_a_suspect_holds_up_no_job_of_any_tenant_or_priority(queue):
    queue.add_batch([[1]], "ann")
    queue.execute(update(schema.jobs).values(crashes=leases.SUSPECT_CRASHES, priority=9))
    queue.add_batch([[2]], "ann")
    queue.add_batch([[3]], "bob")
    lease = queue.lease()
    assert [list(map(tokens, queue.claim(lease, idle=False))) for _ in range(3)] == [[[2]], [[3]], []]
    assert [job.suspect for job in queue.claim(lease)] == [True]


def test_a_small_batch_is_shared_between_the_live_workers(queue):
    queue.add_batch([[7] * 64 + [at] for at in range(90)])
    first, second, third = (queue.lease() for _ in range(3))
    assert [len(queue.claim(lease)) for lease in (first, first, second, third)] == [30, 0, 30, 30]


def test_workers_keep_to_their_own_prefixes_while_there_are_any(queue):
    queue.add_batch([[at % 2] * 64 + [at] for at in range(60)])
    first, second = queue.lease(), queue.lease()
    for _ in range(3):
        assert [{tokens(job)[0] for job in queue.claim(each, size=7)} for each in (first, second)] == [{0}, {1}]


def test_a_claim_is_bounded_by_its_answers_and_takes_at_least_one_job(queue):
    queue.add_batch([[5] * 16] * 20, prompt_lengths=[1] * 16, n=32)
    lease = queue.lease()
    assert [len(queue.claim(lease, size)) for size in (256, 1, 256)] == [4, 1, 4]


def test_a_claim_counts_the_bytes_of_a_beginning_that_is_stored_once_for_many_prompts(queue):
    queue.add_batch([[5] * 20_100] * 10, prompt_lengths=[20_001] * 100, shared_length=20_000)
    claimed = queue.claim(queue.lease(), 256)
    assert (len(claimed), claimed[0].size // 1_000_000) == (5, 8)


def test_handing_jobs_back_never_counts_against_them(queue):
    queue.add_batch([[5], [6]])
    for _ in range(6):
        lease = queue.lease()
        assert len(queue.claim(lease)) == 2
        queue.do(leases.revoke, lease, crashed=False)
    assert queue.column("crashes") == [0, 0]
