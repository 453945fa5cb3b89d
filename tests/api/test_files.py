import socket

import openai
import pytest

from tests.support.processes import jsonl, line, until


def test_files_are_stored_listed_paged_and_deleted(server):
    files = server.openai.files
    made = [files.create(file=(f"../é {at}.jsonl", b"x" * at), purpose="batch") for at in range(3)]
    assert (made[2].bytes, made[2].filename, made[2].purpose) == (2, "../é 2.jsonl", "batch")
    assert files.retrieve(made[2].id) == made[2]
    assert files.content(made[2].id).content == b"xx"
    assert [file.id for file in files.list(limit=2)][:3] == [file.id for file in reversed(made)]
    assert files.list(order="asc", after=made[0].id).data == made[1:]
    assert not {file.id for file in files.list(purpose="batch_output")} & {file.id for file in made}

    assert files.delete(made[1].id).deleted
    assert files.list(after=made[1].id, limit=1).data == made[:1]
    for call in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError):
            call(made[1].id)
    until(lambda: not (server.log.with_suffix("") / "files" / made[1].id).exists())


def test_a_file_expires_when_asked_to(server):
    expiry = {"anchor": "created_at", "seconds": 1}
    file = server.openai.files.create(file=("a", b"x"), purpose="batch", expires_after=expiry)
    assert file.expires_at == file.created_at + 1
    until(lambda: server.http.get(f"/v1/files/{file.id}").status_code == 404)


def test_deleting_the_input_does_not_disturb_its_batch(server):
    batch = server.submit([line(str(at)) for at in range(20)])
    server.openai.files.delete(batch.input_file_id)
    assert server.finish(batch).request_counts.completed == 20


def test_a_wrong_upload_says_what_to_send(server):
    with pytest.raises(openai.BadRequestError, match="Only 'batch'"):
        server.openai.files.create(file=("a", b"x"), purpose="fine-tune")
    assert server.http.post("/v1/files", content=jsonl([line("a")])).json()["error"]["param"] == "file"


@pytest.mark.parametrize("path", ["/v1/files", "/v1/jobs"])
def test_an_oversized_body_is_refused_before_it_is_sent(server, path):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**40}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
