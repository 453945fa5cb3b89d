"""Readiness, metrics and errors tell a full disk, a missing broker and a missing worker apart."""

import os
import resource
from contextlib import closing

import httpx
import psutil
import pytest

from prefixq.protocol import schemas
from prefixq.store import leases, models, overview
from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, line, serve, until
from tests.support.servers import Postgres, Redis, free_port
from tests.support.small_disk import MIB, SmallDisk

MODEL = models.ModelInfo("default", "f", 40_000, 16, {})
LARGE_JOB = line("large", "x" * 500_000)


def readiness(server):
    """Returns the status and the names of the checks that fail, each of which has a sentence."""
    response = server.http.get("/readyz")
    body = response.json()
    assert schemas.Readiness.model_validate(body).model_dump(exclude_unset=True) == body
    failing = {name for name, value in body.items() if value is False}
    assert all(name in " ".join(body["problems"]) for name in failing)
    assert bool(body["problems"]) == bool(failing)
    return response.status_code, failing


def full_disks(server):
    return {disk for disk in ("database", "files", "uploads") if server.counter("prefixq_disk_full", disk=disk)}


def upload(server, size):
    return server.http.post("/v1/files", files={"file": ("in", b"x" * size)}, data={"purpose": "batch"})


def assert_names_the_disk(response, words):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (507, "disk_full")
    assert words in error["message"]


def pretend_that_all_runs(database):
    with database.write() as connection:
        leases.take(connection, models.publish(connection, models.SERVICE, MODEL), 3600)
        overview.note_sweep(connection)


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory):
    """An API alone."""
    with Redis() as redis, Cluster(tmp_path_factory.mktemp("outages"), postgres, redis, dispatcher=None) as running:
        running.redis = redis
        yield running.ready()


@pytest.fixture
def api(cluster):
    pretend_that_all_runs(cluster.database)
    return cluster.client()


def test_a_missing_worker_and_a_missing_dispatcher_are_named_and_the_api_stays_ready(cluster, api):
    assert readiness(api) == (200, set())
    cluster.sql("DELETE FROM leases")
    assert readiness(api) == (200, {"worker"})
    cluster.sql("UPDATE installation SET swept_at = swept_at - 60")
    assert readiness(api) == (200, {"worker", "dispatcher"})
    assert (api.counter("prefixq_broker_up"), full_disks(api)) == (1, set())


def test_a_broker_that_is_down_is_named_before_anything_is_sent_and_batches_are_still_kept(cluster, api):
    cluster.redis.stop()
    try:
        until(lambda: readiness(api) == (200, {"broker"}))
        assert "\nprefixq_broker_up 0.0\n" in api.http.get("/metrics").text
        assert api.submit([line("a")]).status == "validating"
        assert "the broker cannot be reached" in api.log.read_text()
    finally:
        cluster.redis.start()
    until(lambda: readiness(api) == (200, set()))


@pytest.mark.slow
def test_a_broker_that_answers_and_takes_no_message_is_down_for_every_process(cluster, api, llama):
    port = free_port()
    dispatcher = cluster.spawn("dispatcher", "dispatcher", "--metrics-port", port)
    worker = cluster.add_worker(llama, name="other").ready()
    dispatcher.ready()

    def all_report(value):
        pages = [httpx.get(f"http://127.0.0.1:{each}/metrics", trust_env=False) for each in ports]
        return all(f"\nprefixq_broker_up {value}\n" in page.text for page in pages)

    ports = (cluster.port, port, worker.port)
    until(lambda: all_report(1.0))
    cluster.redis.client.config_set("maxmemory", 1)
    until(lambda: all_report(0.0))
    assert cluster.redis.client.ping()
    cluster.redis.client.config_set("maxmemory", 0)
    until(lambda: all_report(1.0))
    dispatcher.kill()
    worker.kill()
    cluster.sql("UPDATE models SET current = false WHERE name = 'other'")


def test_an_upload_over_a_quota_names_the_disk_that_refused_it_and_leaves_nothing(cluster, api):
    kept = upload(api, 100).json()["id"]
    before = set((cluster.folder / "files").iterdir())
    psutil.Process(api.process.pid).rlimit(resource.RLIMIT_FSIZE, (MIB // 2, MIB // 2))

    assert_names_the_disk(upload(api, MIB * 3 // 4), "server's files")
    assert (readiness(api), full_disks(api)) == ((200, {"disk"}), {"files"})
    assert_names_the_disk(upload(api, 2 * MIB), "temporary folder")  # A smaller one is held in memory.
    assert full_disks(api) == {"files", "uploads"}
    assert set((cluster.folder / "files").iterdir()) == before
    assert api.openai.files.delete(kept).deleted


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "small").mkdir()
    with closing(SmallDisk(tmp_path / "small", 16 * MIB)) as disk:
        yield disk


@pytest.mark.slow
def test_on_sqlites_full_disk_signals_name_it_and_deleting_files_brings_the_service_back(llama, small_disk, tmp_path):
    with serve(llama, tmp_path / "data", "--data-dir", small_disk.path, launcher=small_disk.enter) as server:
        empty, large = (upload(server, size).json()["id"] for size in (0, 4 * MIB))
        until(lambda: readiness(server) == (200, set()))
        small_disk.fill()

        assert_names_the_disk(server.post_job(LARGE_JOB), "server's database")
        assert_names_the_disk(upload(server, MIB // 2), "server's files")
        assert (readiness(server), full_disks(server)) == ((503, {"disk"}), {"database", "files"})
        assert len(server.openai.files.content(large).content) == 4 * MIB

        assert server.openai.files.delete(empty).deleted
        assert server.openai.files.delete(large).deleted
        assert small_disk.free() > 3 * MIB
        assert server.openai.files.list().data == []
        until(lambda: readiness(server) == (200, set()))
        assert server.http.post(COMPLETIONS, json=line("a", [5, 6])["body"]).status_code == 200


@pytest.mark.slow
def test_on_postgress_full_disk_signals_name_it_before_any_write_and_until_there_is_room(redis, tmp_path):
    """The database has a small disk of its own. Postgres would end if its write-ahead log's were full."""
    if os.geteuid() != 0:
        pytest.skip("only root can give Postgres a disk of its own")
    with Postgres() as postgres:
        (postgres.folder / "small").mkdir()
        with closing(SmallDisk(postgres.folder / "small", 32 * MIB)) as disk:
            postgres.keep_databases_on(disk)
            with Cluster(tmp_path, postgres, redis, dispatcher=None) as cluster:
                api = cluster.ready().client()
                pretend_that_all_runs(cluster.database)
                file_id = upload(api, MIB).json()["id"]
                assert readiness(api) == (200, set())
                disk.fill()

                assert (readiness(api), full_disks(api)) == ((503, {"disk"}), {"database"})
                assert_names_the_disk(api.post_job(LARGE_JOB), "server's database")
                assert_names_the_disk(api.http.delete(f"/v1/files/{file_id}"), "content is removed")
                assert list((tmp_path / "files").iterdir()) == []
                (disk.outside / "filler").unlink()
                assert api.http.delete(f"/v1/files/{file_id}").json()["deleted"]
                assert readiness(api) == (200, set())
                assert api.post_job(LARGE_JOB).status_code == 202
