import csv
import io
import json

import pytest

from prefixq.batches.errors import OutputError, TableError
from prefixq.batches.input import open_input
from prefixq.batches.options import InputOptions
from prefixq.batches.output import OutputFormat, check_output
from prefixq.batches.tables.reading import read_table
from tests.support.tables import as_csv


def output(custom_id, text):
    choices = [{"message": {"content": text}, "finish_reason": "stop"}]
    return {"custom_id": custom_id, "error": None, "response": {"body": {"choices": choices}}}


def test_a_table_comes_back_whole_and_no_answer_is_a_formula(tmp_path):
    answers = ["=cmd|' /C calc'!A0", " +SUM(1)", "@x", "-2+3", "\t1", "-1.5", "a;b\nc"]
    rows = [["answer", "é"], *([f"={at}", "ü"] for at in range(len(answers) + 2))]
    table = read_table(io.BytesIO(as_csv(rows, ";").encode("cp1252")), [])
    failed = {"custom_id": "9", "error": {"message": "=too long"}}
    outputs = [*(output(str(at), text) for at, text in enumerate(answers, 1)), failed]
    OutputFormat(table=table).write(tmp_path / "out.csv", outputs)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        head, *back = csv.reader(file, delimiter=";")
    assert head == ["\ufeffanswer", "é", "answer_2", "finish_reason", "error"]
    assert [row[:2] for row in back] == rows[1:]
    assert [row[2] for row in back] == [*(f"'{text}" for text in answers[:5]), *answers[5:], "", ""]
    assert back[-1][-1] == "'=too long"

    OutputFormat(table=table, answer_column="label", limit=1).write(tmp_path / "out.jsonl", outputs[:1])
    expected = {"answer": "=0", "é": "ü", "label": answers[0], "finish_reason": "stop", "error": None}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == expected


def test_a_table_comes_back_as_it_was_read_though_it_is_edited(tmp_path):
    (tmp_path / "in.csv").write_bytes("sep=;\nимя\nия\n".encode("cp1251"))
    with open_input(tmp_path / "in.csv", InputOptions(prompt="{имя}", encoding="cp1251")) as source:
        (tmp_path / "in.csv").write_text("sep=;\nother\nrows\n")
        OutputFormat.of(source).write(tmp_path / "out.csv", [output("1", "yes")])
    written = (tmp_path / "out.csv").read_text("utf-8-sig")
    assert written == "sep=;\nимя;answer;finish_reason;error\nия;yes;stop;\n"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_formula_appears_when_a_spreadsheet_expects_another_delimiter(tmp_path, delimiter):
    ordinary = ["a, -1; +2", "List:\n- one (or two)\n- three!", '{"a": [1,-2], "b": "@c"}']
    formulas = [f"a{mark}{text}" for mark in ",;\t\n" for text in ("=A1", "-2+SUM(A1)", "@SUM(A1)", "+cmd|x!A1")]
    table = read_table(io.BytesIO(as_csv([["a", "b"]] * 20, delimiter).encode()), [])
    outputs = [output(str(at), text) for at, text in enumerate(ordinary + formulas, 1)]
    OutputFormat(table=table).write(tmp_path / "out.csv", outputs)
    lines = (tmp_path / "out.csv").read_text().splitlines(keepends=True)
    assert [row[2] for row in csv.reader(lines, delimiter=delimiter)][1:4] == ordinary
    for expected in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=expected) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "-2+", "@S", "+c"))]


def test_results_that_fit_no_row_are_refused_and_nothing_is_written(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n")
    with (
        pytest.raises(TableError, match=r"in.csv: No row has the id '7'"),
        open_input(tmp_path / "in.csv", InputOptions(prompt="{text}")) as source,
    ):
        OutputFormat.of(source).write(tmp_path / "out.csv", [output("7", "yes")])
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_without_its_table_a_batch_can_be_written_as_ids_and_answers(tmp_path):
    OutputFormat(ids_as_table=True).write(tmp_path / "out.TSV", [output("7", "yes")])
    assert (tmp_path / "out.TSV").read_text() == "custom_id\tanswer\tfinish_reason\terror\n7\tyes\tstop\t\n"


@pytest.mark.parametrize(
    ("name", "message"), [(".", "is a folder"), ("in.csv", "is the input file"), ("absent/out.csv", "cannot write")]
)
def test_an_output_that_could_not_be_written_is_refused_beforehand(tmp_path, name, message):
    (tmp_path / "in.csv").touch()
    with pytest.raises(OutputError, match=message):
        check_output(tmp_path / name, tmp_path / "in.csv")


@pytest.mark.parametrize(
    ("status", "item", "cells"),
    [
        ("completed", {"type": "message", "content": [{"text": "yes"}]}, ["yes", "stop"]),
        ("incomplete", {"type": "message", "content": [{"text": "ye"}]}, ["ye", "length"]),
        (
            "completed",
            {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"},
            ['[{"name": "f", "arguments": "{}"}]', "tool_calls"],
        ),
    ],
)
def test_a_response_has_the_cells_of_a_chat_without_its_reasoning(status, item, cells):
    body = {"status": status, "output": [{"type": "reasoning", "content": [{"text": "Hm."}]}, item]}
    result = {"custom_id": "7", "error": None, "response": {"body": body}}
    written = b"".join(OutputFormat(ids_as_table=True).encode([result], ".csv")).decode()
    assert list(csv.reader(io.StringIO(written)))[1] == ["7", *cells, ""]
