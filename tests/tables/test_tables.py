import csv
import gzip
import io
import json

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from prefixq.cli.batch_input import batch_input
from prefixq.cli.batch_output import BatchOutput
from prefixq.cli.table_options import TableOptions
from prefixq.tables.prompts import Template, requests
from prefixq.tables.reading import TableError, read_table
from tests.support.processes import jsonl, line, parse_jsonl

ROWS = [["id", "ticket text"], ["a", 'Café, "£5"; €6\nnext line'], ["b", "{id}"]]


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def asked(content, prompt="{ticket text}", id_column=None):
    template = Template(prompt)
    lines = requests(read_table(io.BytesIO(content), template.names), template, None, id_column)
    return {each.custom_id: each.body["messages"][0]["content"] for each in lines}


def output(custom_id, text):
    choices = [{"message": {"content": text}, "finish_reason": "stop"}]
    return {"custom_id": custom_id, "error": None, "response": {"body": {"choices": choices}}}


@pytest.mark.parametrize(
    "content",
    [
        as_csv(ROWS).encode(),
        as_csv(ROWS, ";").encode("cp1252"),
        as_csv(ROWS, ";").encode("utf-8-sig"),
        as_csv(ROWS, "\t").encode("utf-16"),
        ("sep=|\r\n" + as_csv(ROWS, "|")).encode(),
        (as_csv(ROWS).replace("id,", "id, ", 1) + "\r\n,\r\n").encode(),
        gzip.compress(as_csv(ROWS).encode()),
        jsonl([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]),
    ],
    ids=lambda _: "",
)
def test_tables_as_programs_write_them_ask_the_same(content):
    assert asked(content, id_column="id") == dict(ROWS[1:])


def test_a_delimiter_in_the_text_misleads_nothing():
    assert asked(b"price, net;text\n1,5;a, b, c\n", "{text}") == {"1": "a, b, c"}
    assert asked(b"text\nyes; no\n", "{text}") == {"1": "yes; no"}


def test_braces_that_name_no_column_are_text():
    assert asked(b"a\n1\n", 'Say {"x": {"y": {a}}} {}') == {"1": 'Say {"x": {"y": 1}} {}'}
    assert asked(b"a\n1\n", 'Say {{"x": {a}}} {{a}}') == {"1": 'Say {"x": 1} {a}'}
    assert asked(b'{"a": [1, "\\u00e9"], "b": null}', "{a}{b}") == {"1": '[1, "é"]'}


@pytest.mark.parametrize(
    ("content", "prompt", "message", "number"),
    [
        (b"id,text\n1,a\n", "{txet}", "'txet', which is no column.*'id', 'text'", None),
        (b"id,text\n1,a\n", "Hello", "names no column", None),
        (b"id,text,text\n1,a,b\n", "{text}", "two columns", None),
        (b'id,text\n1,"a\nb"\n2,a,b\n', "{text}", "3 cells.*double quotes", 4),
        (b'id,text\n1,a\n2,"b\n3,c\n', "{text}", "not valid CSV", 3),
        (b"id,text\n1\n", "{text}", "no 'text'", 2),
        (b"id,text\n1,a\n1,b\n", "{text}", "also on line 2", 3),
        (b"id,text\n1,\x81\n", "{text}", "Windows-1252", None),
        (b'{"id": 1, "text": "a"}\n{"id": 2}\n', "{text}", "no 'text'", 2),
        (b'[{"id": 1, "text": "a"}]', "{text}", "JSON array", 1),
        ("id,text\n1,é\n".encode() + b"2,\xe9\n", "{text}", "not valid UTF-8.*--encoding", 3),
        (b'id\ttext\n0\tx\n1\t"a\n2\tb"\n', "{text}", "several lines or is text", 3),
        (b"id,text\n1,a\n", "{text} { id }", "no column", None),
        (b"id,text\n1,a\n", "{text} {id:>3}", "no column", None),
        (b"id,text,Price ($)\n1,a,2\n", "{text} {price ($)}", "no column", None),
        (b"PK\x03\x04", "{text}", "export it as CSV", None),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(content, prompt, message, number):
    with pytest.raises(TableError, match=message) as refusal:
        asked(content, prompt, "id")
    assert refusal.value.line == number


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cell_reaches_its_prompt_unchanged(texts, delimiter):
    content = as_csv([["n", "text"], *enumerate(texts)], delimiter).encode()
    assert list(asked(content, "{text}").values()) == texts


@given(
    st.lists(st.sampled_from([b"a", b",", b";", b'"', b"\n", b"\r", b"\xff\xfe", b"{", b"\0", b"\x1f\x8b", b"sep="]))
)
def test_any_bytes_give_rows_or_a_message(parts):
    try:
        outcome = list(asked(b"".join(parts), "{a}").values())
    except TableError as error:
        outcome = [str(error)]
    assert all(isinstance(each, str) for each in outcome)


def test_options_shape_every_request(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    (tmp_path / "rubric.txt").write_text("Be fair.\n")
    options = TableOptions(
        prompt="@{text}",
        system=f"@{tmp_path}/rubric.txt",
        choices="yes, no",
        no_thinking=True,
        body='{"seed": 1}',
        limit=2,
    )
    with batch_input(tmp_path / "in.csv", options) as made:
        first, _ = parse_jsonl(made.file.read())
    assert first["body"] == {
        "messages": [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "@a"}],
        "temperature": 0,
        "seed": 1,
        "structured_outputs": {"choice": ["yes", "no"]},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a"), line("b")]))
    with batch_input(tmp_path / "in.jsonl", TableOptions(limit=1, body='{"max_tokens": 9}')) as made:
        assert parse_jsonl(made.file.read()) == [line("a", max_tokens=9)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --prompt"),
        ({"prompt": "{text}", "body": "{max_tokens: 1}"}, "--body is not valid JSON"),
        ({"prompt": "{text}", "body": '{"temprature": 1}'}, "temprature"),
        ({"prompt": "{text}", "choices": "a,,b"}, "choice"),
        ({"prompt": "{text}", "choices": "[a],[b]"}, "JSON list"),
        ({"prompt": "{text}", "choices": "[null]"}, "JSON list"),
        ({"prompt": "{text}", "encoding": "hex"}, "--encoding 'hex' is unknown"),
        ({"prompt": "{text}", "system": "@absent.txt"}, "absent.txt"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_runs(tmp_path, capsys, options, message):
    (tmp_path / "in.csv").write_text("text\na\n")
    with pytest.raises(typer.Exit), batch_input(tmp_path / "in.csv", TableOptions(**options)):
        pass
    assert message in capsys.readouterr().err


def test_a_table_comes_back_whole_and_no_answer_is_a_formula(tmp_path):
    answers = ["=cmd|' /C calc'!A0", " +SUM(1)", "@x", "-2+3", "\t1", "-1.5", "a;b\nc"]
    rows = [["answer", "é"], *([f"={at}", "ü"] for at in range(len(answers) + 2))]
    table = read_table(io.BytesIO(as_csv(rows, ";").encode("cp1252")), [])
    failed = {"custom_id": "9", "error": {"message": "=too long"}}
    outputs = [*(output(str(at), text) for at, text in enumerate(answers, 1)), failed]
    BatchOutput(tmp_path / "out.csv", table).write(outputs)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        head, *back = csv.reader(file, delimiter=";")
    assert head == ["\ufeffanswer", "é", "answer_2", "finish_reason", "error"]
    assert [row[:2] for row in back] == rows[1:]
    assert [row[2] for row in back] == [*(f"'{text}" for text in answers[:5]), *answers[5:], "", ""]
    assert back[-1][-1] == "'=too long"

    BatchOutput(tmp_path / "out.jsonl", table, TableOptions(answer_column="label"), limit=1).write(outputs[:1])
    expected = {"answer": "=0", "é": "ü", "label": answers[0], "finish_reason": "stop", "error": None}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == expected


def test_stray_quotes_between_tabs_are_text():
    for texts in (['"Hi" he said', "b"], ['"open', "b"], ["a"] * 60 + ['"late']):
        content = "id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts))
        assert list(asked(content.encode(), "{text}").values()) == texts


@pytest.mark.parametrize(("given", "choices"), [("[1,2.50]", ["1", "2.50"]), (' [ "a,b" ]', ["a,b"])])
def test_choices_may_be_any_json_list(given, choices):
    assert TableOptions(choices=given).fields() == {"structured_outputs": {"choice": choices}}


def test_a_table_comes_back_as_it_was_read_though_it_is_edited(tmp_path):
    (tmp_path / "in.csv").write_bytes("sep=;\nимя\nия\n".encode("cp1251"))
    with batch_input(tmp_path / "in.csv", TableOptions(prompt="{имя}", encoding="cp1251")) as made:
        (tmp_path / "in.csv").write_text("sep=;\nother\nrows\n")
        BatchOutput(tmp_path / "out.csv", made.table).write([output("1", "yes")])
    written = (tmp_path / "out.csv").read_text("utf-8-sig")
    assert written == "sep=;\nимя;answer;finish_reason;error\nия;yes;stop;\n"


def test_results_that_fit_no_row_get_a_message(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("text\na\n")
    with pytest.raises(typer.Exit), batch_input(tmp_path / "in.csv", TableOptions(prompt="{text}")) as made:
        BatchOutput(tmp_path / "out.csv", made.table).write([output("7", "yes")])
    assert "No row has the id" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_formula_appears_when_a_spreadsheet_expects_another_delimiter(tmp_path, delimiter):
    ordinary = ["a, -1; +2", "List:\n- one (or two)\n- three!", '{"a": [1,-2], "b": "@c"}']
    formulas = [f"a{mark}{text}" for mark in ",;\t\n" for text in ("=A1", "-2+SUM(A1)", "@SUM(A1)", "+cmd|x!A1")]
    table = read_table(io.BytesIO(as_csv([["a", "b"]] * 20, delimiter).encode()), [])
    BatchOutput(tmp_path / "out.csv", table).write(
        output(str(at), text) for at, text in enumerate(ordinary + formulas, 1)
    )
    lines = (tmp_path / "out.csv").read_text().splitlines(keepends=True)
    assert [row[2] for row in csv.reader(lines, delimiter=delimiter)][1:4] == ordinary
    for expected in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=expected) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "-2+", "@S", "+c"))]
