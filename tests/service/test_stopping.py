"""SIGTERM while requests are under way: each gets an answer in JSON, and no job is left that nobody waits for."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from prefixq.store import models, schema
from prefixq.store.database import Database, default_url
from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, line, serve, until

ENDLESS = line("endless", [5, 6], max_tokens=30_000)
BLOCKING_REQUESTS = 8


@pytest.fixture(params=["api", pytest.param("serve", marks=pytest.mark.slow)])
def service(request, llama, tmp_path):
    """A server whose jobs do not end, and its database."""
    if request.param == "serve":
        with serve(llama, tmp_path / "data") as server:
            worker = server.worker()
            worker.suspend()
            database = Database(default_url(tmp_path / "data"))
            yield server, database
            worker.kill()
            database.close()
        return
    with Cluster(tmp_path, *map(request.getfixturevalue, ("postgres", "redis")), dispatcher=None) as cluster:
        with cluster.database.write() as connection:
            models.publish(connection, models.SERVICE, models.ModelInfo("default", "f", 40_000, 16, {}))
        yield cluster.ready().client(), cluster.database


def statuses(database):
    with database.read() as connection:
        return connection.scalars(select(schema.jobs.c.status).order_by(schema.jobs.c.pk)).all()


def send(server, head):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)
    connection.sendall(f"{head}\r\nHost: x\r\n\r\n".encode())
    return connection


def status_and_body(connection):
    with connection, connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def test_blocking_requests_get_a_503_and_are_cancelled_and_a_long_poll_gets_its_job(service):
    server, database = service
    job = server.post_job(ENDLESS).json()
    poll = send(server, f"GET /v1/jobs/{job['id']}?wait=3600 HTTP/1.1")
    with ThreadPoolExecutor(BLOCKING_REQUESTS) as threads:
        calls = [threads.submit(server.http.post, COMPLETIONS, json=ENDLESS["body"]) for _ in range(BLOCKING_REQUESTS)]
        until(lambda: len(statuses(database)) == 1 + BLOCKING_REQUESTS)
        server.process.terminate()
        responses = [call.result() for call in calls]

    assert {(each.status_code, each.json()["error"]["code"]) for each in responses} == {(503, "server_stopping")}
    assert all("retry-after" in each.headers for each in responses)
    status, polled = status_and_body(poll)
    assert (status, polled["id"], polled["finished_at"]) == (200, job["id"], None)
    assert statuses(database)[0] in schema.OPEN_JOB
    assert statuses(database)[1:] == ["cancelled"] * BLOCKING_REQUESTS
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("service", ["api"], indirect=True)
def test_a_request_whose_body_is_still_on_its_way_gets_a_503(service):
    server, _ = service
    upload = send(server, "POST /v1/jobs HTTP/1.1\r\nContent-Length: 100\r\nExpect: 100-continue")
    assert upload.recv(4096).startswith(b"HTTP/1.1 100")
    server.process.terminate()
    status, body = status_and_body(upload)
    assert (status, body["error"]["code"]) == (503, "server_stopping")
    assert server.process.wait(30) == 0
