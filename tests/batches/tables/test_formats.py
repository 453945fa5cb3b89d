"""Round trips: the user's columns keep their values and types, in each format and from one to another."""

import csv
import gzip
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixq.batches.errors import TableError
from prefixq.batches.tables import parquet
from tests.support.processes import jsonl, parse_jsonl
from tests.support.tables import as_csv, as_workbook, write_back

ROWS = [["zip", "text"], ["00123", 'Café, "a"\nb'], ["1e5", "=1+1"]]
OBJECTS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
NOON = datetime.fromisoformat("2026-03-01T12:30:00")


def sheet_rows(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


def as_objects(rows):
    header, *others = rows
    return [dict(zip(header, row, strict=True)) for row in others]


WRITERS = {
    "csv": lambda path: path.write_text(as_csv(ROWS), newline=""),
    "jsonl": lambda path: path.write_bytes(jsonl(OBJECTS)),
    "json": lambda path: path.write_text(json.dumps(OBJECTS, indent=1)),
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(OBJECTS), path),
    "xlsx": lambda path: write_back(_saved(path.with_suffix(".csv"), "csv"), path, []),
}
READERS = {
    "csv": lambda path: as_objects(csv.reader(path.read_text().splitlines(keepends=True))),
    "tsv.gz": lambda path: as_objects(
        csv.reader(gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True), delimiter="\t")
    ),
    "jsonl": lambda path: parse_jsonl(path.read_text()),
    "json": lambda path: json.loads(path.read_text()),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
    "xlsx": lambda path: as_objects(sheet_rows(path)),
}


def _saved(path, kind):
    WRITERS[kind](path)
    return path


@pytest.mark.parametrize("target", READERS)
@pytest.mark.parametrize("source", WRITERS)
def test_text_comes_back_unchanged_from_any_format_in_any(tmp_path, source, target):
    given = _saved(tmp_path / f"in.{source}", source)
    back = READERS[target](write_back(given, tmp_path / f"out.{target}", ["007", "no"], answer_column="label"))
    assert [{name: row[name] for name in ("zip", "text", "label")} for row in back] == [
        OBJECTS[0] | {"label": "007"},
        OBJECTS[1] | {"label": "no"},
    ]


TYPED = {
    "text": pa.array(["a", None, "c"], pa.large_string()),
    "small": pa.array([1, None, -3], pa.int8()),
    "id": pa.array([2**63 + 1, 2, 3], pa.uint64()),
    "share": pa.array([0.1, float("nan"), 2], pa.float32()),
    "price": pa.array([Decimal("1.10"), None, Decimal(3)], pa.decimal128(9, 2)),
    "at": pa.array([1, None, 3], pa.timestamp("ns", "UTC")),
    "day": pa.array([date(2026, 3, 1), None, date(1850, 1, 1)]),
    "tags": pa.array([["x"], [], None]),
    "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
}


def test_parquet_keeps_its_own_columns_exactly_over_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1)
    pq.write_table(pa.table(TYPED, metadata={"owner": "me"}), tmp_path / "in.parquet")
    given = pq.read_table(tmp_path / "in.parquet")
    back = pq.read_table(write_back(tmp_path / "in.parquet", tmp_path / "out.parquet", ["yes", "no"]))
    assert back.select(list(TYPED)).schema.equals(given.schema, check_metadata=True)
    assert repr(back.select(list(TYPED)).to_pylist()) == repr(given.to_pylist())
    assert back["answer"].to_pylist() == ["yes", None, "no"]
    assert pq.read_table(write_back(tmp_path / "in.parquet", tmp_path / "one.parquet", ["yes"], limit=1)).num_rows == 1


def test_the_index_of_a_pandas_frame_survives_in_parquet(tmp_path):
    pd.DataFrame({"text": ["a", "b"]}, index=pd.Index(["x", "y"], name="key")).to_parquet(tmp_path / "in.parquet")
    back = pd.read_parquet(write_back(tmp_path / "in.parquet", tmp_path / "out.parquet", ["yes", "no"]))
    assert back["answer"].to_dict() == {"x": "yes", "y": "no"}


def test_typed_values_lose_nothing_in_text_or_in_a_workbook(tmp_path):
    pq.write_table(pa.table(TYPED), tmp_path / "in.parquet")
    first = READERS["csv"](write_back(tmp_path / "in.parquet", tmp_path / "out.csv", []))[0]
    at = "1970-01-01 00:00:00.000000001Z"
    assert [first[name] for name in TYPED] == ["a", "1", str(2**63 + 1), "0.1", "1.10", at, "2026-03-01", '["x"]', "u"]
    first, second, third = READERS["xlsx"](write_back(tmp_path / "in.parquet", tmp_path / "out.xlsx", []))
    assert [first[name] for name in ("small", "id", "share", "price", "at")] == [1, str(2**63 + 1), 0.1, 1.1, at]
    assert (first["day"].date(), second["share"], third["day"]) == (date(2026, 3, 1), None, "1850-01-01")


def test_a_workbooks_cells_keep_their_types(tmp_path):
    rows = [
        ["text", "count", "share", "done", "at", "opens", "zip", "mixed"],
        ["a", 3, 0.5, True, NOON, time(9, 30), "007", 1],
        ["b", None, 2, False, NOON.replace(hour=0, minute=0), None, "1", "n/a"],
    ]
    (tmp_path / "in.xlsx").write_bytes(as_workbook(Tickets=rows))
    back = sheet_rows(write_back(tmp_path / "in.xlsx", tmp_path / "out.xlsx", ["yes", "no"]))
    assert repr([row[:8] for row in back]) == repr(rows)
    schema = pq.read_schema(write_back(tmp_path / "in.xlsx", tmp_path / "out.parquet", ["yes", "no"]))
    expected = ["string", "int64", "double", "bool", "timestamp[us]", "time64[us]", "string", "string"]
    assert list(map(str, schema.types[:8])) == expected


def test_json_values_get_a_type_in_parquet_only_if_it_changes_none(tmp_path):
    rows = [
        {"text": "a", "large": 2**60 + 1, "huge": 2**70, "both": 2**60 + 1, "list": [1], "object": {"k": 1}},
        {"text": "b\ud800", "large": 1, "huge": 1, "both": 0.5, "list": []},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = READERS["parquet"](write_back(tmp_path / "in.jsonl", tmp_path / "out.parquet", []))
    assert [first[name] for name in rows[0]] == ["a", 2**60 + 1, str(2**70), str(2**60 + 1), [1], '{"k": 1}']
    assert (second["text"], second["object"]) == ("b?", None)


def test_two_columns_of_one_name_both_come_back(tmp_path):
    (tmp_path / "in.csv").write_text("text,note,note,answer\na,b,c,d\n")
    (row,) = READERS["json"](write_back(tmp_path / "in.csv", tmp_path / "out.json", ["e"]))
    assert list(row.items())[:5] == [("text", "a"), ("note", "b"), ("note_2", "c"), ("answer", "d"), ("answer_2", "e")]


def test_a_models_text_is_only_ever_text_in_a_workbook(tmp_path):
    answers = ["=SUM(A1)", "{=A1}", "http://127.0.0.1/", "<r><t>a</t></r></is><f>1</f><is><r></r>", "12", "😊" * 20_000]
    (tmp_path / "in.csv").write_text("text\n" + "a\n" * len(answers))
    sheet = openpyxl.load_workbook(write_back(tmp_path / "in.csv", tmp_path / "out.xlsx", answers)).active
    *cells, long = sheet["B"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(t, "s", None) for t in answers[:-1]]
    assert long.value.endswith("😊 [cut here, since a cell holds no more]")
    assert len(long.value.encode("utf-16-le")) <= 2 * 32_767


def test_what_a_format_cannot_hold_is_refused_before_any_work(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n" + "b" * 40_000)
    with pytest.raises(TableError, match=r"in.csv, line 3: An Excel cell holds 32,767 characters"):
        write_back(tmp_path / "in.csv", tmp_path / "out.xlsx", [])
    far = pa.array([2**40], pa.timestamp("s", str(UTC)))
    pq.write_table(pa.table({"text": ["a"], "far": far}), tmp_path / "in.parquet")
    with pytest.raises(TableError, match=r"'far' of type .* can only be copied to another Parquet file"):
        write_back(tmp_path / "in.parquet", tmp_path / "out.csv", [])
    assert pq.read_table(write_back(tmp_path / "in.parquet", tmp_path / "out.parquet", ["yes"])).num_rows == 1


def test_a_folder_has_a_row_for_each_visible_file_and_an_error_for_what_is_no_text(tmp_path):
    files = {"b.txt": b"two\r\n", "a/x.md": "één".encode("utf-16"), "c.png": b"\x89PNG\0", ".git/y": b"", "d.txt": b""}
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    back = READERS["json"](write_back(tmp_path / "in", tmp_path / "out.json", ["1", "2"]))
    assert [(row["path"], row["text"], row["answer"]) for row in back] == [
        ("a/x.md", "één", "1"),
        ("b.txt", "two\n", "2"),
        ("c.png", None, None),
        ("d.txt", "", None),
    ]
    assert ("not text in utf-8" in back[2]["error"], "empty" in back[3]["error"]) == (True, True)
