"""A Python caller's way from a table to its answers, on this machine and through a server."""

import csv
from functools import partial

import pytest

from prefixq.batches import remote
from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import RunError
from prefixq.batches.input import open_input
from prefixq.batches.local import run_batch
from prefixq.batches.options import input_options
from prefixq.batches.output import Layout
from prefixq.batches.tables.destination import Destination
from prefixq.cli.options import Storage, Working
from prefixq.client import Client
from tests.support.processes import jsonl, line

LABELLING = input_options({"prompt": "Is {text} good?", "id_column": "key", "choices": "yes,no"})


@pytest.fixture
def client(server):
    return Client(str(server.http.base_url), api_key=None)


@pytest.fixture
def setup(llama, tmp_path):
    return Working(threads=1).local_setup(str(llama), Storage(data_dir=tmp_path / "data"))


def test_a_table_is_labelled_alike_here_and_by_a_server_and_nothing_is_printed(client, setup, tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes("key;text\r\nx;Café\r\ny;b\r\nz;c\r\n".encode("cp1252"))
    here, there = [], []
    with open_input(tmp_path / "in.csv", LABELLING) as source:
        local = run_batch(source, Destination(tmp_path / "local.csv"), setup, on_progress=here.append)
        deliver = partial(Layout.of(source).write, Destination(tmp_path / "served.csv"))
        served = remote.submit(client, source, tmp_path).finish(deliver, there.append)

    assert (tmp_path / "local.csv").read_bytes() == (tmp_path / "served.csv").read_bytes()
    rows = list(csv.DictReader((tmp_path / "local.csv").read_text("utf-8-sig").splitlines(), delimiter=";"))
    assert [row["text"] for row in rows] == ["Café", "b", "c"]
    assert {row["answer"] for row in rows} <= {"yes", "no"}
    for outcome, reports in ((local, here), (served, there)):
        assert outcome.batch["request_counts"] == {"total": 3, "completed": 3, "failed": 0}
        assert reports[-1].batch == outcome.batch
    assert not here[0].model_loaded
    assert capsys.readouterr() == ("", "")


def test_a_submission_is_repeated_only_once_its_caller_has_let_go(client, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a")]))
    notices = []
    with open_input(tmp_path / "in.jsonl") as source:
        first = remote.submit(client, source, tmp_path)
        again = remote.submit(client, source, tmp_path, on_notice=notices.append)
        again.detach()
        fresh = remote.submit(client, source, tmp_path)
    assert first.batch["id"] == again.batch["id"] != fresh.batch["id"]
    assert notices == [f"Reattaching to {first.batch['id']}."]


def test_failed_lines_are_an_outcome_and_a_refused_batch_is_an_error(client, tmp_path):
    too_long = [line(f"long {at}", max_tokens=10**6) for at in range(7)]
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("good"), *too_long]))
    with open_input(tmp_path / "in.jsonl") as source:
        outcome = remote.submit(client, source, tmp_path).finish()
    assert outcome.failed == 7
    assert [failure["custom_id"] for failure in outcome.first_failures] == [f"long {at}" for at in range(5)]

    retried = remote.retry(client, outcome.batch["id"], tmp_path, changes=RequestChanges(model="other"))
    with pytest.raises(RunError, match=r"was refused: Line 1.*'other'"):
        retried.finish(partial(Layout().write, Destination(tmp_path / "out.jsonl")))
    assert not (tmp_path / "out.jsonl").exists()
