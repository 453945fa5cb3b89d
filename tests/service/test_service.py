"""Several workers, models and tenants, on Postgres and Redis."""

import json
import time

import openai
import pytest

from benchmarks.workloads import batch as workload
from prefixq.store import keys
from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, jsonl, line, prefilled, until
from tests.support.stores import text
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tiny, postgres, redis, tmp_path_factory):
    """Two workers of a hybrid model, with no folder in common with each other or the API."""
    with Cluster(tmp_path_factory.mktemp("pair"), postgres, redis, lease_seconds=20) as cluster:
        for _ in range(2):
            cluster.add_worker(tiny("qwen3_5_text"))
        yield cluster.ready()


def test_two_workers_on_docqa_compute_little_more_than_the_optimum_and_count_it(pair):
    client, workers = pair.client(), [pair.client(port=worker.port) for worker in pair.workers]

    def counters():
        names = ("prefill_tokens_total", "cached_tokens_total", "generated_tokens_total", "step_tokens_sum")
        return [sum(worker.counter(f"prefixq_{name}") for worker in workers) for name in names]

    before, lines = counters(), workload("docqa", scale=4)
    batch = client.finish(client.submit([each | {"body": each["body"] | {"max_tokens": 3}} for each in lines]))
    prefill, cached, generated, run = (after - first for after, first in zip(counters(), before, strict=True))
    assert batch.optimum_tokens <= prefill <= 1.15 * batch.optimum_tokens
    assert (prefill + cached, generated) == (batch.usage.input_tokens, batch.usage.output_tokens)
    assert run == prefill + generated - len(lines)  # An answer's last token is never run.


def test_two_workers_share_a_batch_with_a_single_prefix_and_log_ids_but_no_text(pair):
    client = pair.client()
    batch = client.finish(
        client.submit([line(str(n), f"{'Secret rubric. ' * 60}{n}", max_tokens=40) for n in range(120)])
    )
    shares = [[each for each in worker.events("job ended") if each.get("batch") == batch.id] for worker in pair.workers]
    assert min(map(len, shares)) >= 0.35 * 120
    assert {each["job"] for share in shares for each in share} == {o["id"] for o in client.lines(batch.output_file_id)}
    assert not any("Secret" in process.text() for process in (pair.api, pair.dispatcher, *pair.workers))


def test_users_text_stays_text_in_postgres(pair):
    client, odd = pair.client(), "\0 \u2028 '; DROP TABLE jobs; -- %s \ud83e"
    job = client.job(client.post_job(line(odd[:-1], odd[:-1], stop=odd[:3], cache_salt=odd[:-1])).json()["id"])
    assert (job["status"], job["custom_id"]) == ("completed", odd[:-1])
    batch = client.finish(client.submit([line(odd, odd[:-1])], metadata={"\0": odd[:-1]}))
    assert client.lines(batch.output_file_id)[0]["custom_id"] == odd
    assert client.http.get("/v1/jobs/%00").status_code == client.http.get("/v1/models/%00").status_code == 404


def test_a_batch_is_cancelled_or_expires_and_keeps_what_had_finished(pair):
    client, lines = pair.client(), [line("quick", max_tokens=1), line("endless", max_tokens=30_000)]
    cancelled, expiring = client.submit(lines), client.submit(lines, completion_window="4s")
    until(lambda: client.batch(cancelled).request_counts.completed)
    client.openai.batches.cancel(cancelled.id)
    for batch, status in ((client.finish(cancelled), "cancelled"), (client.finish(expiring), "expired")):
        assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == (status, 1, 1)
    until(lambda: not any(pair.client(port=each.port).counter("prefixq_running_sequences") for each in pair.workers))


def test_models_come_go_and_are_replaced_without_mixing_answers(llama, postgres, redis, tmp_path):
    successor = write_gguf(tmp_path / "new.gguf", *gguf_parts(hf_model("llama", seed=1)))
    with Cluster(tmp_path, postgres, redis) as cluster:
        old, _ = cluster.add_worker(llama), cluster.add_worker(llama, name="other")
        client = cluster.ready().client()
        assert [model.id for model in client.openai.models.list()] == ["default", "other"]
        refusal = client.post_job(line("a", model="unknown"))
        assert (refusal.status_code, "'default', 'other'" in refusal.text.replace('\\"', "'")) == (404, True)

        old.popen.terminate()
        old.popen.wait()
        waiting = client.submit([line("a"), line("b")])
        until(lambda: client.batch(waiting).status == "in_progress")
        cluster.add_worker(successor).ready()
        fingerprints = [client.job(client.post_job(line("a")).json()["id"])["response"]["body"]["system_fingerprint"]]
        listed = json.loads(cluster.command("workers", "--json").stdout)["models"]
        summary = [(each["takes_new_jobs"], each["open_jobs"], len(each["workers"])) for each in listed]
        assert summary == [(False, 2, 0), (True, 0, 1), (True, 0, 1)]

        old.start().ready()
        fingerprints += [
            o["response"]["body"]["system_fingerprint"] for o in client.lines(client.finish(waiting).output_file_id)
        ]
        fingerprints.append(client.openai.models.retrieve("default").fingerprint)
        assert fingerprints == [listed[index]["fingerprint"] for index in (1, 0, 0, 1)]
        assert "other" in cluster.command("workers", "--retire", "other").stdout
        assert [model.id for model in client.openai.models.list()] == ["default"]


@pytest.fixture(scope="module")
def tenants(llama, postgres, redis, tmp_path_factory):
    limits = ("--max-file-size", "1MiB", "--max-queued-jobs", 1000)
    with Cluster(tmp_path_factory.mktemp("tenants"), postgres, redis, 20, limits, ("--retention", "1h")) as cluster:
        cluster.add_worker(llama)
        with cluster.database.write() as connection:
            cluster.keys = [keys.create(connection, tenant)[1] for tenant in ("ann", "bob")]
        yield cluster.ready(), *map(cluster.client, cluster.keys)


def test_a_tenant_sees_only_its_own_jobs_files_and_prefixes(tenants):
    _, ann, bob = tenants
    job = line("a", text(0, 700))
    posted = [client.post_job(job, headers={"idempotency-key": "k"}).json()["id"] for client in (ann, bob)]
    assert [prefilled(c.job(own)["response"]["body"]) for c, own in zip((ann, bob), posted, strict=True)] == [700, 700]
    batch = ann.finish(ann.submit([job], COMPLETIONS))
    assert batch.usage.input_tokens_details.cached_tokens == 699

    paths = [f"jobs/{posted[0]}", f"batches/{batch.id}", f"batches/{batch.id}/results"]
    paths += [
        f"files/{file}{tail}" for file in (batch.input_file_id, batch.output_file_id) for tail in ("", "/content")
    ]
    assert {(ann.http.get(f"/v1/{p}").status_code, bob.http.get(f"/v1/{p}").status_code) for p in paths} == {(200, 404)}
    refused = [bob.http.post(f"/v1/{path}/cancel") for path in paths[:2]] + [bob.http.delete(f"/v1/{paths[3]}")]
    refused.append(bob.http.post("/v1/batches", json={"input_file_id": batch.input_file_id, "endpoint": COMPLETIONS}))
    assert [response.status_code for response in refused] == [404] * 4
    listed = "".join(bob.http.get(f"/v1/{kind}").text for kind in ("jobs", "batches", "files"))
    assert [each in listed for each in (*posted, batch.id, batch.input_file_id)] == [False, True, False, False]


def test_a_key_is_needed_stored_hashed_and_can_be_revoked(tenants):
    cluster, ann, _ = tenants
    with pytest.raises(openai.AuthenticationError, match="not known"):
        cluster.client("wrong").openai.models.list()
    assert [ann.http.get(path, headers={"authorization": ""}).status_code for path in ("/v1/jobs", "/readyz")] == [
        401,
        200,
    ]
    assert cluster.keys[0][12:] not in str(cluster.sql("SELECT * FROM api_keys")) + cluster.command("keys").stdout
    created = json.loads(cluster.command("keys", "create", "--tenant", "ann", "--json").stdout)
    own_job = ann.post_job(line("a")).json()["id"]
    ann.job(own_job)
    assert cluster.client(created["key"]).http.get(f"/v1/jobs/{own_job}").status_code == 200
    assert cluster.command("keys", "revoke", created["id"]).exit_code == 0
    assert cluster.client(created["key"]).http.get("/v1/jobs").status_code == 401


def test_a_key_caps_the_priority_of_jobs_batches_and_blocking_requests(tenants):
    cluster, ann, _ = tenants
    created = json.loads(cluster.command("keys", "create", "--tenant", "cy", "--max-priority", "-5", "--json").stdout)
    cy = cluster.client(created["key"])
    refusal = cy.post_job(line("a") | {"priority": 0})
    assert (refusal.status_code, "up to -5" in refusal.text) == (403, True)
    cy.job(cy.post_job(line("a")).json()["id"])
    cy.finish(cy.submit([line("a")]))
    cy.openai.completions.create(model="default", prompt="a", max_tokens=1)
    assert [priority for (priority,) in cluster.sql("SELECT priority FROM jobs WHERE tenant = 'cy'")] == [-5] * 3
    assert cluster.command("keys", "cap", created["id"]).exit_code == 0
    for client in (cy, ann):
        assert client.job(client.post_job(line("a") | {"priority": 100}).json()["id"])["priority"] == 100


def test_a_job_that_fills_every_step_holds_up_no_blocking_request_and_no_other_tenant(tenants):
    _, ann, bob = tenants
    hog = ann.post_job(line("hog", [5], n=128, max_tokens=2000, ignore_eos=True)).json()["id"]
    until(lambda: ann.http.get(f"/v1/jobs/{hog}").json()["status"] == "running")
    ann.openai.completions.create(model="default", prompt="a", max_tokens=1)
    bob.job(bob.post_job(line("a")).json()["id"])
    assert ann.http.post(f"/v1/jobs/{hog}/cancel").json()["status"] == "cancelled"


def test_a_small_tenant_gets_past_a_large_one_whose_queue_is_full(tenants):
    _, ann, bob = tenants
    large = ann.submit([line(str(n), [5, n % 500], max_tokens=200) for n in range(1000)], COMPLETIONS)
    refusal = ann.post_job(line("more"))
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "too_many_queued_jobs")
    until(lambda: ann.http.get("/metrics").text.count('state="running"} 0.0') == 0)
    assert bob.finish(bob.submit([line(str(n)) for n in range(5)])).request_counts.completed == 5
    assert ann.batch(large).request_counts.completed < 400
    ann.openai.batches.cancel(large.id)
    ann.finish(large)


def test_a_file_over_the_limit_is_refused(tenants):
    upload = {"files": {"file": ("big", jsonl([line("a", "x" * (1 << 20))]))}, "data": {"purpose": "batch"}}
    response = tenants[1].http.post("/v1/files", **upload)
    assert (response.status_code, "1 MiB" in response.text) == (413, True)


def test_what_ended_before_the_retention_is_deleted(tenants):
    cluster, ann, _ = tenants
    old = [ann.finish(ann.submit([line("a")])), ann.job(ann.post_job(line("a")).json()["id"])]
    for table, column in (("files", "created_at"), ("batches", "completed_at"), ("jobs", "finished_at")):
        cluster.sql(f"UPDATE {table} SET {column} = {column} - 7200")
    new = ann.finish(ann.submit([line("a")]))
    cluster.dispatcher.kill().start()
    until(lambda: ann.http.get(f"/v1/batches/{old[0].id}").status_code == 404)
    until(lambda: len(list((cluster.folder / "files").iterdir())) == 2)
    time.sleep(0.2)
    assert ann.http.get(f"/v1/jobs/{old[1]['id']}").status_code == 404
    assert len(ann.lines(ann.batch(new).output_file_id)) == 1


def test_an_open_port_without_a_key_and_an_unknown_schema_are_refused(pair, postgres):
    # The address is refused before anything is bound to it.
    exposed = pair.command("api", "--host", "0.0.0.0", "--port", "0")
    assert (exposed.exit_code, "prefixq keys create" in exposed.stderr) == (2, True)
    unmigrated = postgres.new_database()
    for command in (["api"], ["dispatcher"], ["worker", "--model", "unread.gguf"]):
        result = pair.command(*command, "--database-url", unmigrated)
        assert (result.exit_code, "prefixq migrate" in result.stderr) == (2, True)
