import os
import pty
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from prefixq.batches import local
from prefixq_worker.embedded.service import Embedded
from tests.support.commands import invoke
from tests.support.processes import PREFIXQ, jsonl, line, parse_jsonl, until


@pytest.fixture
def arguments(llama, tmp_path):
    def write(lines):
        (tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else jsonl(lines))
        paths = [tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--data-dir", tmp_path / "data"]
        return ["run", *map(str, paths), "--model", str(llama), "--threads", "1"]

    return write


def outputs(tmp_path):
    return parse_jsonl((tmp_path / "out.jsonl").read_text())


def completed_ids(tmp_path):
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{tmp_path}/data/prefixq.db?mode=ro", uri=True)) as db,
    ):
        return {row[0] for row in db.execute("SELECT id FROM jobs WHERE status = 'completed'")}
    return set()


def test_a_run_writes_a_line_per_request_in_order_and_sums_up(arguments, tmp_path):
    lines = [line(f"q{at}", [5] * 100 + [20 - at], model="anything") for at in range(10)]
    result = invoke(*arguments(lines))
    assert result.exit_code == 0, result.stderr
    assert [each["custom_id"] for each in outputs(tmp_path)] == [each["custom_id"] for each in lines]
    summary = dict(re.findall(r"(\w+) +([\d,]+) tokens", result.stderr))
    assert summary == {"prompt": "1,010", "cached": "900", "prefilled": "110", "optimum": "110", "generated": "40"}
    assert not list((tmp_path / "data" / "files").iterdir())


def test_a_run_learns_of_its_end_without_waiting_for_its_next_poll(arguments, monkeypatch):
    wait = Embedded.wait_for_dispatcher
    woken = []
    monkeypatch.setattr(Embedded, "wait_for_dispatcher", lambda service, seconds: woken.append(wait(service, seconds)))
    monkeypatch.setattr(local, "POLL_SECONDS", 120)
    assert invoke(*arguments([line("a")])).exit_code == 0
    assert set(woken) == {True}


def test_failed_lines_keep_their_places_and_name_the_limit(arguments, tmp_path):
    lines = [
        line("context", [5] * 600),
        line("chat"),
        line("cache", [5] * 300),
        line("fits", [5] * 250, max_tokens=None),
    ]
    result = invoke(*arguments(lines), "--context-length", "500", "--cache-memory", "128KiB", "--dtype", "float32")
    assert result.exit_code == 1
    context, chat, cache, fits = outputs(tmp_path)
    assert "context holds 500" in context["error"]["message"]
    assert "--cache-memory" in cache["error"]["message"] in result.stderr
    assert (chat["error"], fits["response"]["body"]["usage"]["total_tokens"]) == (None, 256)


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGKILL, -signal.SIGKILL), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_an_interrupted_run_resumes_without_redoing_what_had_finished(arguments, tmp_path, how, status):
    command = arguments([line(str(at), f"Question {at}", max_tokens=1 + 12 * at) for at in range(40)])
    with subprocess.Popen(
        [PREFIXQ, *command], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        until(lambda: completed_ids(tmp_path))
        process.send_signal(how)
    assert process.returncode == status
    assert not (tmp_path / "out.jsonl").exists()
    finished = completed_ids(tmp_path)

    result = invoke(*command, "--lease-seconds", "3600")
    assert (result.exit_code, "Resuming" in result.stderr) == (0, True)
    assert [each["custom_id"] for each in outputs(tmp_path)] == list(map(str, range(40)))
    assert finished <= {each["id"] for each in outputs(tmp_path)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", __file__], "is not a GGUF file"),
        (["--model", "absent.gguf"], "does not exist"),
        (["--context-length", "99999"], "32,768"),
        (["--cache-memory", "1"], "--cache-memory"),
        (["-o", "/absent/out.jsonl"], "cannot write"),
        (["--data-dir", f"{__file__}/data"], "--data-dir"),
        (["--database-url", "nonsense"], "--database-url"),
    ],
)
def test_what_cannot_run_gets_one_line_and_status_2(arguments, options, message, capfd):
    command = arguments([line("a")])
    if options[0] in command:
        del command[command.index(options[0]) : command.index(options[0]) + 2]
    result = invoke(*command, *options)
    assert result.exit_code == 2
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)
    assert capfd.readouterr().err == "", "the worker's process printed too"


@pytest.mark.parametrize("option", ["--prompt", "--choices", "--model", "-o"])
def test_an_option_that_takes_one_value_is_refused_two(arguments, option):
    result = invoke(*arguments([line("a")]), "--prompt", "a", "--choices=a", option, "b")
    assert (result.exit_code, option in result.stderr, "given twice" in result.stderr) == (2, True, True)


@pytest.mark.slow
def test_an_interrupted_table_leaves_its_finished_rows_and_a_changed_table_computes_only_the_rest(llama, tmp_path):
    def write(numbers):
        (tmp_path / "in.csv").write_text("n,text\n" + "".join(f"{n},Question {n} {'x ' * n}\n" for n in numbers))

    write(range(600))
    command = [
        "run",
        tmp_path / "in.csv",
        "-o",
        tmp_path / "out.csv",
        "--model",
        llama,
        "--data-dir",
        tmp_path / "data",
    ]
    command += ["--prompt", "{text}", "--choices", "yes,no"]
    screen, terminal = pty.openpty()
    shown = bytearray()
    with subprocess.Popen([PREFIXQ, *command], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        until(lambda: shown.extend(os.read(screen, 1 << 16)) or re.search(rb"[1-9]\d*/600, [\d,]+ tokens", shown))
        process.terminate()
    assert process.returncode == 130
    assert re.search(rb"(\n|\x1b\[2K|^)[\d:]{8} INFO the model runs on", shown), "the log has a line of its own"
    _, *finished = (tmp_path / "out.partial.csv").read_text().splitlines()
    assert 0 < len(finished) < 600

    numbers = [int(row.partition(",")[0]) for row in finished]
    write([600, *reversed(numbers)])
    result = invoke(*command)
    assert re.search(f"{len(finished)} answers? (were|was) reused", result.stderr)
    assert (tmp_path / "out.csv").read_text().splitlines()[:1:-1] == finished
    assert not (tmp_path / "out.partial.csv").exists()


def test_a_malformed_file_is_refused_with_line_numbers_and_the_output_left_alone(arguments, tmp_path):
    (tmp_path / "out.jsonl").write_text("yesterday")
    result = invoke(*arguments(jsonl([line("a")]) + b"{oops\n"))
    assert (result.exit_code, "line 2: The line is not valid JSON" in result.stderr) == (2, True)
    assert (tmp_path / "out.jsonl").read_text() == "yesterday"


def test_the_services_process_never_loads_torch():
    modules = "prefixq.cli.main, prefixq.batches.local, prefixq.api.application, prefixq_worker.inference.model_info"
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"]).returncode
        == 0
    )
