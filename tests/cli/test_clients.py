import csv
import gzip
import json
import os
import pty
import re
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from prefixq.cli import status
from prefixq.client import Client
from tests.support.commands import invoke
from tests.support.processes import CHAT, PREFIXQ, jsonl, line, parse_jsonl, prefixq, until


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXQ_URL", f"{server.http.base_url}/v1")
    monkeypatch.chdir(tmp_path)
    return invoke


@pytest.fixture
def paused(server):
    worker = server.worker()
    worker.suspend()
    yield worker
    with suppress(psutil.Error):
        worker.resume()


def test_a_spreadsheet_is_labelled_by_submit_and_written_back_alike_by_results(client, llama, tmp_path):
    (tmp_path / "in.csv").write_bytes("key;text\r\nx;Café\r\ny;b\r\nz;c\r\n".encode("cp1252"))
    options = ("in.csv", "--prompt", "Is {text} good?", "--choices", "yes,no", "--id-column", "key")
    submitted = client("submit", *options, "-o", "served.csv")
    assert submitted.exit_code == 0, submitted.stderr
    rows = list(csv.DictReader((tmp_path / "served.csv").read_text("utf-8-sig").splitlines(), delimiter=";"))
    assert [(row["text"], row["answer"] in ("yes", "no")) for row in rows] == [("Café", True), ("b", True), ("c", True)]

    assert "is read as Windows-1252" in submitted.stderr

    client("results", submitted.stdout.strip(), "--table", "in.csv", "--id-column", "key", "-o", "later.csv")
    assert (tmp_path / "later.csv").read_bytes() == (tmp_path / "served.csv").read_bytes()
    assert json.loads(client("plan", *options, "--model", str(llama), "--json").stdout)["requests"] == 3


def test_answers_follow_their_rows_contents_when_the_table_has_changed(client, tmp_path):
    (tmp_path / "in.csv").write_text("text,note\nfirst,a\nsecond,b\nthird,c\n")
    options = ("--prompt", "{text}", "--ask", "p=P?", "--ask", "q=Q?", "--choices", "yes,no", "--probabilities")
    batch = client("submit", "in.csv", *options, "-o", "out.jsonl").stdout.strip()
    first, second, _ = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert len({first["p_p_yes"], first["q_p_yes"], second["p_p_yes"]}) == 3

    (tmp_path / "changed.csv").write_text("note,Text\nx,second\ny,new\nz,first\n")
    changed = client("results", batch, "--table", "changed.csv")
    moved, new, last = parse_jsonl(changed.stdout)
    assert "1 row was not in the batch, starting at line 3." in changed.stderr
    assert client("results", batch, "--table", "changed.csv", "--answer-column", "label").exit_code == 2
    assert [list(row.values())[2:] for row in (moved, last)] == [list(row.values())[2:] for row in (second, first)]
    assert (new["p"], new["error"]) == (None, "The batch has no request with this row's text.")
    (tmp_path / "other.csv").write_text("text\nother\n")
    refused = client("results", batch, "--table", "other.csv", "-o", "other.jsonl")
    assert (refused.exit_code, "No row has the text" in refused.stderr) == (2, True)


def test_a_batch_that_does_not_say_what_it_asked_takes_only_the_rows_that_it_quotes(client, server, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("1", "In English: first"), line("2", "In English: second")]))
    batch = client("submit", "in.jsonl", "--wait").stdout.strip()

    def exit_status(*texts, options=()):
        (tmp_path / "in.csv").write_text(
            "id,tongue,text\n" + "".join(f"{n},English,{t}\n" for n, t in enumerate(texts, 1))
        )
        return client("results", batch, "--table", "in.csv", *options).exit_code

    assert (exit_status("first", "second"), exit_status("second", "first"), exit_status("first", "other")) == (0, 2, 2)
    server.http.delete(f"/v1/files/{server.http.get(f'/v1/batches/{batch}').json()['input_file_id']}")
    assert (exit_status("first", "second"), exit_status("first", "second", options=("--id-column", "id"))) == (2, 0)


def test_a_table_may_come_from_standard_input(client, tmp_path):
    assert client("submit", "-", "--prompt", "{text}", "-o", "out.csv", stdin="text\nfirst\n").exit_code == 0
    assert (tmp_path / "out.csv").read_text().startswith("text,answer,finish_reason,error\nfirst,")


def test_standard_output_gets_only_the_results_if_they_go_there(client):
    piped = client("submit", "-", "--prompt", "{text}", "--answer-column", "label", "-o", "-", stdin="text\nfirst\n")
    assert [row["text"] for row in parse_jsonl(piped.stdout)] == ["first"]
    assert piped.stderr.startswith("batch_")


def test_failed_lines_are_reported_and_retried_alone(client, tmp_path):
    lines = [line("good", n=2), line("long", max_tokens=10**6), line("empty", max_tokens=1, logit_bias={"1": 100})]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(jsonl(lines)))
    first = client("submit", "in.jsonl.gz", "--wait")
    batch = first.stdout.strip()
    assert first.exit_code == 1
    assert re.search("3 answers were cut off.*\n1 answer was empty.\n1 failed:\n  'long'", first.stderr)
    assert [each["custom_id"] for each in parse_jsonl(client("results", batch).stdout)] == ["good", "long", "empty"]
    assert re.search("is completed: 2 of 3.*\n.*\n +cached .* saved", client("status", batch).stdout)
    assert batch in client("status").stdout

    second = client("retry", batch, "--body", '{"max_tokens": 2}', "-o", "again.jsonl")
    assert second.exit_code == 0
    assert [each["custom_id"] for each in parse_jsonl((tmp_path / "again.jsonl").read_text())] == ["long"]
    assert "No line" in client("retry", second.stdout.strip()).stderr


def test_status_names_files_and_metadata_and_the_log_tells_each_batchs_start_and_end(client, server):
    lines = [line(str(at), f"{'A rubric. ' * 20}{at}") for at in range(3)]
    file = server.openai.files.create(file=("tickets\u202e.jsonl", jsonl(lines)), purpose="batch")
    options = {"endpoint": CHAT, "completion_window": "24h", "metadata": {"team": "a\x1b[2Jb"}}
    batch = server.finish(server.openai.batches.create(input_file_id=file.id, **options))
    refused = server.finish(server.submit(b"no JSON"))

    listing = client("status").stdout
    assert re.search(rf"{batch.id} +completed .* tickets .jsonl +team=a \[2Jb\n", listing)
    usages = [each["usage"] for each in json.loads(client("status", "--json").stdout)]
    prompt = sum(usage["input_tokens"] for usage in usages)
    cached = sum(usage["input_tokens_details"]["cached_tokens"] for usage in usages)
    assert listing.endswith(f"{cached / prompt:.1%} of their {prompt:,} prompt tokens were cached.\n")
    assert "File: tickets .jsonl\nMetadata: team=a [2Jb\n" in client("status", batch.id).stdout

    until(lambda: f"{refused.id} ('in.jsonl') failed: its file was refused" in server.log.read_text())
    name = re.escape(f"{batch.id} ('tickets\\u202e.jsonl')")
    assert re.search(f"{name} started: 3 requests for 'default'\n", server.log.read_text())
    assert re.search(
        rf"{name} completed after \d+ s: 3 of 3 requests succeeded, 0 failed; [\d.]+% ", server.log.read_text()
    )


def test_status_watches_a_batch_until_it_has_ended(client, server, paused, monkeypatch):
    batch = server.submit([line("a")])
    until(lambda: server.batch(batch).status == "in_progress")
    fetched = []

    def fetch(self, batch_id, real=Client.batch):
        fetched.append(real(self, batch_id))
        if len(fetched) == 3:
            paused.resume()
        return fetched[-1]

    monkeypatch.setattr(Client, "batch", fetch)
    monkeypatch.setattr(status, "WATCH_SECONDS", 0.02)
    watched = client("status", batch.id, "--watch")
    assert (watched.exit_code, watched.stdout.count("0 of 1 requests")) == (0, 1)
    assert "is completed: 1 of 1" in watched.stdout


def test_status_redraws_a_terminal_until_it_is_interrupted(client, server):
    batch = server.submit([line("a")])
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([PREFIXQ, "status", "--watch"], stdout=terminal, stderr=terminal, env=environment) as process:
        shown = bytearray()
        until(lambda: shown.extend(os.read(screen, 4096)) or batch.id.encode() in shown or b"Traceback" in shown)
        process.terminate()
        until(lambda: shown.extend(os.read(screen, 4096)) or b"Interrupted" in shown or b"Error" in shown)
    assert (process.returncode, shown.startswith(b"\x1b[2J")) == (130, True)


def test_status_keeps_the_newest_batch_on_a_small_screen(client, server):
    newest = [server.finish(server.submit(b"no JSON")) for _ in range(4)][-1]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "6"}
    with subprocess.Popen([PREFIXQ, "status", "--watch"], stdout=terminal, stderr=terminal, env=environment) as process:
        shown = bytearray()
        until(lambda: shown.extend(os.read(screen, 4096)) or shown.count(b"\x1b[2J") > 1 or b"Traceback" in shown)
        process.terminate()
    rows = shown.decode().split("\x1b[2J\x1b[H")[1].splitlines()
    assert len(rows) < 6
    assert max(map(len, rows)) <= 80
    assert any(row.startswith(newest.id) for row in rows)


def test_results_and_an_eta_come_in_mid_run_and_a_cancelled_batch_can_be_retried(client, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("slow", max_tokens=30_000), line("quick")]))
    batch = client("submit", "in.jsonl").stdout.strip()
    (early,) = until(lambda: parse_jsonl(client("results", batch).stdout))
    assert early["custom_id"] == "quick"
    assert re.search(r"in_progress: 1 of 2 .* ETA 0:00:\d\d", client("status", batch).stdout)
    assert "wait until it has ended" in client("retry", batch).stderr
    assert "cancel" in client("cancel", batch).stdout
    assert client("results", batch, "--wait").exit_code == 1
    assert "1 of 1 requests succeeded" in client("retry", batch, "--body", '{"max_tokens": 1}', "--wait").stderr


def test_an_interrupted_submit_reattaches_and_draws_a_bar(client, paused, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a"), line("b")]))
    command, (screen, terminal) = ("submit", "in.jsonl", "--wait", "-o", "out.jsonl"), pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([PREFIXQ, *command], stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        shown = bytearray()
        until(lambda: shown.extend(os.read(screen, 4096)) or (b"0/2" in shown and "━".encode() in shown))
        process.kill()
        batch = process.stdout.read().decode()
    paused.resume()
    again = client(*command)
    assert (again.exit_code, again.stdout, "Reattaching" in again.stderr) == (0, batch, True)
    assert len(parse_jsonl((tmp_path / "out.jsonl").read_text())) == 2
    assert client(*command).stdout != batch


def test_a_batch_whose_window_ends_is_retried(client, paused, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("late")]))
    expired = client("submit", "in.jsonl", "--wait", "--completion-window", "1s")
    assert (expired.exit_code, "completion window ended" in expired.stderr) == (1, True)
    paused.resume()
    assert client("retry", expired.stdout.strip(), "--wait").exit_code == 0


def test_a_batch_that_ends_while_validating_keeps_the_output_and_is_retried_whole(client, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a"), line("b")]))
    (tmp_path / "out.jsonl").write_text("earlier")
    post = Client.create_batch

    def cancelled_at_once(*given, **named):
        counts = {"total": 0, "completed": 0, "failed": 0}
        return post(*given, **named) | {"status": "cancelled", "request_counts": counts}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Client, "create_batch", cancelled_at_once)
        first = client("submit", "in.jsonl", "-o", "out.jsonl")
    assert (first.exit_code, (tmp_path / "out.jsonl").read_text()) == (2, "earlier")
    with pytest.MonkeyPatch.context() as patch:
        get, counts = Client.batch, {"total": 0, "completed": 0, "failed": 0}
        patch.setattr(Client, "batch", lambda *given: get(*given) | {"status": "cancelled", "request_counts": counts})
        patch.setattr(Client, "results", lambda *_: iter(()))
        assert client("results", first.stdout.strip(), "-o", "out.jsonl").exit_code == 2
        again = client("retry", first.stdout.strip())
    assert "2 of 2 requests succeeded" in client("results", again.stdout.strip(), "--wait").stderr


def test_what_cannot_be_done_gets_one_line_and_status_2(client, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a")]))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cases = {
            ("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}"): "cannot reach.*--url",
            ("status", "../files"): "no (batch|route)",
            ("cancel", "batch_absent"): "no batch",
            ("submit", "absent.jsonl"): "No such file",
            ("submit", "in.jsonl", "--body", "{max_tokens: 1}"): "--body is not valid JSON",
            ("submit", "in.jsonl", "--prompt", "{custom_id}", "--system", "@absent.txt"): "absent.txt",
            ("submit", "in.jsonl", "-o", "out.ods"): "cannot write .ods files",
            ("results", "batch_absent", "--encoding", "cp1251"): "--encoding needs --table",
            ("submit", "in.jsonl", "--completion-window", "soon"): "completion_window",
            ("submit", "in.jsonl", "--model", "other", "--wait"): "refused: Line 1.*'other'",
        }
        for arguments, message in cases.items():
            result = client(*arguments)
            assert result.exit_code == 2
            assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)


def test_help_imports_nothing_heavy():
    imported = prefixq("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "typer" in imported
    assert not re.search(r"\| +(torch|numpy|sqlalchemy|fastapi|pydantic)\n", imported)
