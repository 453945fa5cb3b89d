import csv
import gzip
import io
import json

import pytest

from prefixq.batches.errors import OutputError, TableError
from prefixq.batches.input import open_input
from prefixq.batches.options import input_options
from prefixq.batches.output import Layout
from prefixq.batches.tables.destination import Destination
from tests.support.processes import parse_jsonl
from tests.support.tables import as_csv, result, write_back


def test_a_table_comes_back_whole_and_no_answer_is_a_formula(tmp_path):
    answers = ["=cmd|' /C calc'!A0", " +SUM(1)", "@x", "-2+3", "\t1", "-1.5", "a;b\nc"]
    rows = [["answer", "text"], *([f"={at}", "ü"] for at in range(len(answers) + 1))]
    (tmp_path / "in.csv").write_bytes(as_csv(rows, ";").encode("cp1252"))
    with write_back(tmp_path / "in.csv", tmp_path / "out.csv", answers).open(encoding="utf-8", newline="") as file:
        head, *back = csv.reader(file, delimiter=";")
    assert head == ["\ufeffanswer", "text", "answer_2", "finish_reason", "error"]
    assert [row[:2] for row in back] == rows[1:]
    assert [row[2] for row in back] == [*(f"'{text}" for text in answers[:5]), *answers[5:], ""]

    written = write_back(tmp_path / "in.csv", tmp_path / "out.jsonl", answers, answer_column="label", limit=1)
    expected = {"answer": "=0", "text": "ü", "label": answers[0], "finish_reason": "stop", "error": None}
    assert json.loads(written.read_text()) == expected


def test_a_table_comes_back_as_it_was_read_though_it_is_edited(tmp_path):
    (tmp_path / "in.csv").write_bytes("sep=;\nимя\nия\n".encode("cp1251"))
    with open_input(tmp_path / "in.csv", input_options({"prompt": "{имя}", "encoding": "cp1251"})) as source:
        (tmp_path / "in.csv").write_text("sep=;\nother\nrows\n")
        Layout.of(source).write(Destination(tmp_path / "out.csv"), [result("1", "yes")])
    written = (tmp_path / "out.csv").read_text("utf-8-sig")
    assert written == "sep=;\nимя;answer;finish_reason;error\nия;yes;stop;\n"


@pytest.mark.parametrize(
    ("cells", "answer", "written"),
    [
        (['a 5" disk', '"Hi" he said'], 'x\t"y"\nz', r'x\t"y"\nz'),
        (['a 5" disk', '"Hi"'], '"=A1"', '\'"=A1"'),
        (['"Hi"', '"a ""b"""'], "x\ny", '"x\ny"'),
    ],
)
def test_tab_separated_cells_come_back_byte_for_byte(tmp_path, cells, answer, written):
    (tmp_path / "in.tsv").write_text("id\ttext\n" + "".join(f"007\t{cell}\n" for cell in cells))
    back = write_back(tmp_path / "in.tsv", tmp_path / "out.tsv", [answer] * 2).read_text()
    assert back == "id\ttext\tanswer\tfinish_reason\terror\n" + "".join(f"007\t{c}\t{written}\tstop\t\n" for c in cells)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_formula_appears_when_a_spreadsheet_expects_another_delimiter(tmp_path, delimiter):
    ordinary = ["a, -1; +2", "List:\n- one (or two)\n- three!", '{"a": [1,-2], "b": "@c"}']
    formulas = [f"a{mark}{text}" for mark in ",;\t\n" for text in ("=A1", "-2+SUM(A1)", "@SUM(A1)", "+cmd|x!A1")]
    (tmp_path / "in.csv").write_text(as_csv([["a", "text"]] * 20, delimiter))
    written = write_back(tmp_path / "in.csv", tmp_path / "out.csv", ordinary + formulas)
    lines = written.read_text().splitlines(keepends=True)
    assert [row[2] for row in csv.reader(lines, delimiter=delimiter)][1:4] == ordinary
    for expected in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=expected) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "-2+", "@S", "+c"))]


def test_results_that_fit_no_row_are_refused_and_nothing_is_written(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n")
    with (
        pytest.raises(TableError, match=r"in.csv: No row has the id '7'"),
        open_input(tmp_path / "in.csv", input_options({"prompt": "{text}"})) as source,
    ):
        Layout.of(source).write(Destination(tmp_path / "out.csv"), [result("7", "yes")])
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_json_lines_get_output_lines_unless_columns_are_asked_for_and_an_empty_row_has_its_error(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": null}\n{"text": "a"}\n{"text": "  "}\n')
    lines = parse_jsonl(write_back(tmp_path / "in.jsonl", tmp_path / "out.jsonl", ["yes"]).read_text())
    assert [(each["custom_id"], each["error"] and each["error"]["code"]) for each in lines] == [
        ("1", "empty_row"),
        ("2", None),
        ("3", "empty_row"),
    ]
    packed = write_back(tmp_path / "in.jsonl", tmp_path / "out.json.gz", ["yes"]).read_bytes()
    empty, full, _ = json.loads(gzip.decompress(packed))
    assert (empty["answer"], empty["error"]) == (None, "The row was not run, since it is empty in 'text'.")
    assert full == {"text": "a", "answer": "yes", "finish_reason": "stop", "error": None}


def test_without_its_table_a_batch_can_be_written_as_ids_and_answers(tmp_path):
    failed = {"custom_id": "8", "error": {"message": "=too long"}}
    Layout().write(Destination(tmp_path / "out.TSV"), [result("7", "yes"), failed])
    written = (tmp_path / "out.TSV").read_text()
    assert written == "custom_id\tanswer\tfinish_reason\terror\n7\tyes\tstop\t\n8\t\t\t'=too long\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (".", "is a folder"),
        ("in.csv", "is the input file"),
        ("absent/out.csv", "cannot write"),
        ("out.xls", "cannot write .xls files"),
        ("out.csv.zst", "cannot write .zst files"),
        ("out.parquet.gz", "cannot write .parquet.gz files"),
    ],
)
def test_an_output_that_could_not_be_written_is_refused_beforehand(tmp_path, name, message):
    (tmp_path / "in.csv").touch()
    with pytest.raises(OutputError, match=message):
        Destination(tmp_path / name).check(tmp_path / "in.csv")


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
def test_a_response_has_the_cells_of_a_chat_without_its_reasoning(tmp_path, status, item, cells):
    body = {"status": status, "output": [{"type": "reasoning", "content": [{"text": "Hm."}]}, item]}
    Layout().write(Destination(tmp_path / "out.csv"), [{"custom_id": "7", "error": None, "response": {"body": body}}])
    assert list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))[1] == ["7", *cells, ""]
