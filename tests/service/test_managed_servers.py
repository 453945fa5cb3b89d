"""The whole service on what a hosted set-up offers: PgBouncer, Redis with TLS, and files and checkpoints over SFTP."""

import pytest

from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, line, prefilled, until
from tests.support.servers import PgBouncer, Sftp, TlsRedis
from tests.support.stores import text

PREFIX = text(0, 600)


@pytest.mark.slow
def test_a_batch_runs_and_the_next_worker_restores_its_checkpoint(postgres, redis, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", redis.url)
    with PgBouncer(postgres, sessions=2) as pgbouncer, TlsRedis() as broker, Sftp() as sftp:
        sftp.log_in(monkeypatch)
        files = ("--files-url", sftp.url("files"))
        with Cluster(tmp_path, pgbouncer, broker, lease_seconds=20, api=files, dispatcher=files) as cluster:
            worker = cluster.add_worker(llama, "--checkpoint-url", sftp.url("checkpoints"))
            client = cluster.ready().client()
            batch = client.finish(client.submit([line(str(n), [*PREFIX, n, 9]) for n in range(20)], COMPLETIONS))
            assert [each["custom_id"] for each in client.lines(batch.output_file_id)] == [str(n) for n in range(20)]
            stored = {path.name for path in (sftp.root / "files").iterdir()}
            assert stored == {batch.input_file_id, batch.output_file_id}
            assert broker.client.keys("_kombu.binding.*")

            worker.popen.terminate()
            assert worker.popen.wait(60) == 0
            assert list((sftp.root / "checkpoints").rglob("*.safetensors"))
            worker.start().ready()
            assert prefilled(client.http.post(COMPLETIONS, json=line("", [*PREFIX, 99, 9])["body"]).json()) == 2

            client.openai.files.delete(batch.input_file_id)
            until(lambda: not (sftp.root / "files" / batch.input_file_id).exists())
            sftp.stop()
            try:
                download = client.http.get(f"/v1/files/{batch.output_file_id}/content")
            finally:
                sftp.start()
            assert (download.status_code, download.json()["error"]["code"]) == (503, "files_unavailable")
