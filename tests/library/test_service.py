"""`prefixq.run` and `prefixq.load`, with a real worker."""

import random
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from decimal import Decimal
from enum import Enum

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import prefixq
from benchmarks.workloads import prose
from prefixq.batches.tables.frames import FrameTable
from prefixq.library import bar

ROWS = [{"zip": "007", "text": "I love it", "count": 1}, {"zip": "010", "text": "It broke", "count": None}]
LABELLING = {"prompt": "Is this good? {text}", "choices": ["yes", "no"], "probabilities": True}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def service(llama, data_dir):
    with prefixq.load(llama, data_dir=data_dir, context_length=1000, cache_memory="64MiB") as loaded:
        yield loaded


def computed(service):
    """Returns the last call's requests that were not reused, and the prompt tokens that it computed."""
    batch = service.last_batch
    prefilled = batch["usage"]["input_tokens"] - batch["usage"]["input_tokens_details"]["cached_tokens"]
    return batch["request_counts"]["total"] - batch["reused_answers"], prefilled


def count(data_dir, table):
    with closing(sqlite3.connect(data_dir / "prefixq.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_each_kind_of_rows_comes_back_as_that_kind_with_its_own_columns_untouched(service, data_dir):
    expected = service.run(ROWS, **LABELLING)
    assert [{name: row[name] for name in ROWS[0]} for row in expected] == ROWS
    assert all(row["confidence"] == row[f"p_{row['answer']}"] for row in expected)
    assert "answer" not in ROWS[0]

    frame = pd.DataFrame(ROWS, index=[7, 7]).astype({"count": "Int8", "zip": "category"})
    frame[0] = pd.to_datetime(["2026-03-01", None], utc=True)
    answered = service.run(frame, **LABELLING)
    pd.testing.assert_frame_equal(answered[frame.columns], frame)
    assert answered["confidence"].tolist() == [row["confidence"] for row in expected]
    assert "answer" not in frame

    polars = service.run(pl.DataFrame(ROWS, schema_overrides={"count": pl.Int8}), **LABELLING)
    assert (polars.to_dicts(), polars.schema["count"], polars.schema["error"]) == (expected, pl.Int8, pl.String)
    assert service.run(pa.Table.from_pylist(ROWS), **LABELLING).to_pylist() == expected
    assert [count(data_dir, table) for table in ("batches", "jobs", "files")] == [0, 0, 0]


def test_a_server_gives_the_same_answers(service, server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXQ_URL", str(server.http.base_url))
    (tmp_path / "in.csv").write_text("text\nI love it\nIt broke\n")
    served = prefixq.run(tmp_path / "in.csv", **LABELLING)
    assert [row["p_yes"] for row in served] == [row["p_yes"] for row in service.run(ROWS, **LABELLING)]
    with pytest.raises(prefixq.BatchError, match="'other' is not served"):
        prefixq.run(ROWS, "other", **LABELLING)


def test_a_rerun_computes_only_what_has_changed(service):
    rows = [{"text": f"Ticket {number}"} for number in range(52)]
    first = service.run(rows[:50], **LABELLING)
    again = service.run(rows[::-1], **LABELLING)
    assert (again[:1:-1], computed(service)[0]) == (first, 2)
    assert service.run(rows[:50], fresh=True, **LABELLING) == first
    assert computed(service)[0] == 50


def test_a_higher_limit_redoes_only_the_answers_that_were_cut_off(service):
    rows = [{"text": prose(random.Random(number), 1)} for number in range(20)]
    asking = {"prompt": "{text}", "choices": ["a", "b", "In the invoice was late", "the printer was late"]}
    with pytest.warns(UserWarning, match="cut off"):
        first = service.run(rows, body={"max_tokens": 2}, **asking)
    cut_off = sum(row["finish_reason"] == "length" for row in first)
    again = service.run(rows, body={"max_tokens": 50}, **asking)
    assert 0 < cut_off == computed(service)[0] < 20
    assert {row["finish_reason"] for row in again} == {"stop"}


def test_five_questions_compute_each_document_once(service):
    rng = random.Random(1)
    rows = [{"text": prose(rng, 30)} for _ in range(4)]
    service.run(rows, prompt="{text}", ask={"only": "Is it late?"}, choices=["yes", "no"], body={"cache_salt": "one"})
    once = computed(service)[1]
    assert once > 4 * 600
    ask = {f"q{number}": f"Is {number} late?" for number in range(5)}
    answered = service.run(rows, prompt="{text}", ask=ask, choices=[True, False])
    assert computed(service)[1] < once + 4 * 5 * 20
    assert {row[name] for row in answered for name in ask} <= {True, False}


def test_a_row_that_is_empty_or_too_long_fails_alone_unless_it_may_be_cut(service):
    frame = pd.DataFrame({"text": ["short", None, "long " * 2000]})
    with pytest.warns(UserWarning, match="Row 2: The row was not run|1 of the requests failed") as warned:
        short, empty, long = service.run(frame, **LABELLING).to_dict("records")
    assert [warning.filename for warning in warned] == [__file__] * 2
    assert (pd.isna(short["error"]), "empty" in empty["error"], "context holds" in long["error"]) == (True, True, True)
    cut = service.run(frame.dropna(), truncate=True, **LABELLING)
    assert (cut["truncated"].tolist(), cut["error"].isna().all()) == ([False, True], True)


def test_a_raw_prompt_gets_its_choices_without_the_space_before_them(service):
    (row,) = service.run(ROWS[:1], raw=True, **LABELLING)
    assert row["confidence"] == row[f"p_{row['answer']}"]


def test_no_rows_give_no_rows(service):
    assert service.run([], **LABELLING) == []
    empty = service.run(pl.DataFrame(schema={"text": pl.String}), **LABELLING)
    assert (len(empty), empty.schema["confidence"]) == (0, pl.Float64)


@pytest.mark.slow
def test_an_interrupted_call_leaves_the_service_usable_and_its_finished_answers_stored(service, data_dir, monkeypatch):
    def interrupt(_, progress):
        if progress.ended_requests:
            raise KeyboardInterrupt

    rows = [{"text": f"{number} " * 100} for number in range(400)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(bar.Bar, "show", interrupt)
        service.run(rows, **LABELLING)
    assert count(data_dir, "jobs") == 0
    service.run(rows, **LABELLING)
    assert 0 < computed(service)[0] < 400


def test_the_bar_moves_with_tokens_before_any_answer_has_ended(service, monkeypatch, capsys):
    reports = []
    show = bar.Bar.show
    monkeypatch.setattr(bar.Bar, "show", lambda self, progress: (reports.append(progress), show(self, progress)))
    body = {"max_tokens": 900, "ignore_eos": True}
    with pytest.warns(UserWarning, match="cut off"):
        service.run(ROWS, prompt="{text}", body=body, progress=True)
    shares = [report.share_done for report in reports]
    assert shares == sorted(shares)
    assert any(0 < report.share_done < 1 and not report.ended_requests for report in reports)
    assert "2 answers, 2 cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (ROWS, {"promt": "{text}"}, TypeError, "did you mean 'prompt'"),
        (ROWS, {"prompt": "{text}", "temperature": 1}, TypeError, "go into body="),
        (ROWS, {}, prefixq.BatchError, "give prompt="),
        (ROWS, {"prompt": "{txet}"}, prefixq.BatchError, "rows: --prompt names 'txet'"),
        ([{"text": "a"}, {}], {"prompt": "{text}"}, prefixq.BatchError, "rows, row 2: The row has no 'text'"),
        (["a"], {"prompt": "{text}"}, prefixq.BatchError, "Row 1 is 'a'"),
        (pl.LazyFrame(ROWS), {"prompt": "{text}"}, TypeError, "collect"),
        (ROWS, {"prompt": "{text}", "cache_memory": "much"}, prefixq.BatchError, "'much' is not a size"),
        (ROWS, {"prompt": "{text}"}, prefixq.BatchError, "absent.gguf does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_is_refused_before_the_model_is_looked_for(rows, options, error, message):
    with pytest.raises(error, match=message):
        prefixq.run(rows, model="absent.gguf", **options)


def test_importing_it_loads_nothing_heavy():
    check = "import sys, prefixq; assert not {'numpy', 'pydantic'} & set(sys.modules); prefixq.run; "
    subprocess.run([sys.executable, "-c", check + "assert not {'torch', 'pyarrow'} & set(sys.modules)"], check=True)


@pytest.mark.slow
def test_a_plain_script_needs_no_guard_and_what_a_killed_one_left_is_removed(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXQ_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("PREFIXQ_MODEL", str(llama))
    killed = subprocess.run([sys.executable, "-c", "import os, prefixq; s = prefixq.load(); os.kill(os.getpid(), 9)"])
    assert (killed.returncode, count(tmp_path, "models")) == (-signal.SIGKILL, 1)
    (tmp_path / "script.py").write_text(f"import prefixq\nprint(len(prefixq.run({ROWS}, **{LABELLING})))\n")
    finished = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (finished.stdout, finished.stderr, count(tmp_path, "models")) == ("2\n", "", 0)


def test_the_nulls_of_pandas_in_dicts_are_empty_cells(service):
    with pytest.warns(UserWarning, match="3 rows are not run"):
        answered = service.run([{"text": null} for null in (pd.NA, pd.NaT, Decimal("NaN"))], **LABELLING)
    assert [row["answer"] for row in answered] == [None] * 3


def test_a_failed_row_rounds_no_other_answer_in_pandas(service):
    frame = pd.DataFrame({"text": ["a", None]}, index=[5, 3])
    frame.attrs["source"] = "survey"
    questions = {"id": {"question": "Which?", "choices": [2**53 + 1]}, "ok": {"question": "Good?", "choices": [True]}}
    with pytest.warns(UserWarning, match="not run"):
        answered = service.run(frame, prompt="{text}", questions=questions, body={"max_tokens": 30})
    assert answered.loc[answered["ok"], "id"].to_dict() == {5: 2**53 + 1}
    assert answered.attrs == frame.attrs


def test_an_enum_gives_its_values_as_choices(service):
    (row,) = service.run(ROWS[:1], prompt="{text}", choices=Enum("Mood", {"GOOD": "good", "BAD": "bad"}))
    assert row["answer"] in ("good", "bad")


def test_a_float32_is_asked_about_as_it_prints():
    table = pa.table({"score": pa.array([0.1, None], pa.float32())})
    for frame in (table, table.to_pandas(), pl.from_arrow(table)):
        assert [row.cells for row in FrameTable(frame).rows()] == [[0.1], [None]]


def test_the_warning_names_the_column_that_has_this_runs_errors(service):
    with pytest.warns(UserWarning, match="column 'error_2' says why"):
        service.run([{"text": "a", "error": None}], prompt="{text}", body={"max_tokens": 10**6})
