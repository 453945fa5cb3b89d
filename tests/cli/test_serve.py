import os
import signal

import psutil
import pytest

from tests.support.commands import invoke
from tests.support.processes import CHAT, COMPLETIONS, line, parse_jsonl, prefixq, serve, until
from tests.support.tiny_models import END_OF_TEXT, IM_END, hf_tokenizer, write_parrot

LINES = [line(str(at), f"Question {at}", max_tokens=1 + 5 * at) for at in range(40)]


def in_mid_run(server, batch, beyond=0):
    """Returns the results that were committed by then."""
    until(lambda: server.batch(batch).request_counts.completed > beyond)
    return server.http.get(f"/v1/batches/{batch.id}/results").json()["data"]


def assert_whole(server, batch, earlier):
    outputs = server.lines(server.finish(batch).output_file_id)
    assert [each["custom_id"] for each in outputs] == [each["custom_id"] for each in LINES]
    assert 0 < len(earlier) < len(LINES)
    assert all(each in outputs for each in earlier)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_server_resumes_its_batch_and_keeps_what_had_finished(llama, tmp_path, how, status):
    with serve(llama, tmp_path / "data", "--lease-seconds", "3600") as server:
        batch, worker = server.submit(LINES), server.worker()
        finished = in_mid_run(server, batch)
        server.process.send_signal(how)
        assert server.process.wait(30) == status
        until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    with serve(llama, tmp_path / "data", "--lease-seconds", "3600") as server:
        assert_whole(server, batch, finished)


@pytest.mark.slow
def test_a_worker_that_is_frozen_past_its_lease_and_then_killed_loses_no_job(llama, tmp_path):
    with serve(llama, tmp_path / "data", "--lease-seconds", "1") as server:
        batch = server.submit(LINES[:1])
        server.finish(batch)
        job = server.post_job(line("long", max_tokens=600)).json()
        until(lambda: server.job(job["id"], 0)["status"] == "running")
        server.worker().suspend()
        try:
            server.job(job["id"], wait=2.5)
        finally:
            server.worker().resume()
        assert server.job(job["id"])["response"]["body"]["usage"]["completion_tokens"] == 600
        assert "taking a new one" in server.log.read_text()

        batch = server.submit(LINES)
        earlier = in_mid_run(server, batch)
        os.kill(server.worker().pid, signal.SIGKILL)
        until(lambda: server.http.get("/readyz").status_code == 503)
        assert "loading its model" in server.http.get("/").text
        assert_whole(server, batch, earlier)


@pytest.mark.slow
def test_every_route_stops_at_every_end_token(tmp_path):
    newline, letter, colon = (hf_tokenizer().encode(text).ids[0] for text in "\nA:")
    follows = {newline: letter, letter: END_OF_TEXT, END_OF_TEXT: letter, colon: IM_END}
    with serve(write_parrot(tmp_path / "parrot.gguf", follows), tmp_path / "data") as server:
        for url, prompt, text in ((CHAT, "Hi", "A"), (COMPLETIONS, [newline], "A"), (COMPLETIONS, [colon], "")):
            request = line("a", prompt, ignore_eos=False, max_tokens=9)
            bodies = [
                server.http.post(url, json=request["body"]).json(),
                server.job(server.post_job(request).json()["id"])["response"]["body"],
                server.lines(server.finish(server.submit([request], url)).output_file_id)[0]["response"]["body"],
            ]
            for (choice,) in (body["choices"] for body in bodies):
                assert (choice["message"]["content"] if url == CHAT else choice["text"]) == text
                assert choice["finish_reason"] == "stop"


def test_a_second_server_is_refused_its_data_folder_or_port_but_a_run_may_share_the_folder(llama, server, tmp_path):
    data_dir = server.log.with_suffix("")
    same_folder = invoke("serve", "--model", llama, "--port", "0", "--data-dir", data_dir)
    assert (same_folder.exit_code, "another `prefixq serve`" in same_folder.stderr) == (2, True)
    same_port = invoke("serve", "--model", llama, "--port", server.http.base_url.port, "--data-dir", tmp_path)
    assert (same_port.exit_code, "--port" in same_port.stderr) == (2, True)

    options = ("--prompt", "Say {text}", "--choices", "yes", "--answer-column", "label", "--data-dir", data_dir)
    run = prefixq("run", "/dev/stdin", "-o", "/dev/stdout", "--model", llama, *options, input="text\nHi\n")
    assert run.returncode == 0, run.stderr
    assert parse_jsonl(run.stdout) == [{"text": "Hi", "label": "yes", "finish_reason": "stop", "error": None}]
    assert [model.id for model in server.openai.models.list()] == ["default"]


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_server_with_one_line(llama, tmp_path):
    result = invoke("serve", "--model", llama, "--port", "0", "--data-dir", tmp_path, "--cache-memory", "10")
    assert result.exit_code == 2
    assert result.stderr.splitlines()[-1].startswith("error: --cache-memory")
