import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixq.batches.errors import TableError
from tests.support.processes import jsonl
from tests.support.tables import as_csv, as_workbook, asked

ROWS = [["id", "ticket text"], ["a", 'Café, "£5"; €6\nnext line'], ["b", "{id}"]]
OBJECTS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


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
        jsonl(OBJECTS),
        json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
        as_csv([["Ticket report", ""], ["", ""], *ROWS]).encode(),
        as_csv([["Tickets, by day"], ["Exported", "today"], [], *ROWS], ";").encode(),
        as_csv([["Report"], *ROWS], "\t").encode(),
        ("# exported today, by hand\n" + as_csv(ROWS)).encode(),
        as_csv([["ID", " Ticket\xa0Text"], *ROWS[1:]]).encode(),
        as_workbook(Tickets=ROWS),
        as_workbook(Notes=[["Read me"]], Empty=[], Tickets=[["Report"], [], *([None, *row] for row in ROWS), []]),
    ],
    ids=lambda _: "",
)
def test_tables_as_programs_write_them_ask_the_same(content):
    assert asked(content, id_column="id") == dict(ROWS[1:])


def test_a_delimiter_in_the_text_misleads_nothing():
    assert asked(b"price, net;text\n1,5;a, b, c\n", "{text}") == {"1": "a, b, c"}
    assert asked(b"text\nyes; no\n", "{text}") == {"1": "yes; no"}


def test_stray_quotes_between_tabs_are_text():
    for texts in (['"Hi" he said', "b"], ['"open', "b"], ["a"] * 60 + ['"late']):
        content = "id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts))
        assert list(asked(content.encode(), "{text}").values()) == texts


def test_where_two_readings_are_possible_an_option_chooses():
    titled = b"Text\nid,text\n1,a\n"
    with pytest.raises(TableError, match="--header-row 1 or --header-row 2"):
        asked(titled, "{text}")
    assert asked(titled, "{text}", header_row=2) == {"1": "a"}
    workbook = as_workbook(May=[["text"], ["a"]], June=[["Text"], ["text"], ["b"]])
    assert asked(workbook, "{text}", sheet="1") == {"1": "a"}
    assert asked(workbook, "{text}", sheet="june", header_row=2) == {"1": "b"}


def test_a_row_that_only_looks_like_a_header_or_a_comment_is_a_row():
    assert asked(b"#,text\n#1,text\n#2,b\n", "{text}") == {"1": "text", "2": "b"}
    assert asked(b"text\nsome,text\n", "{text}") == {"1": "some,text"}
    assert asked(b",text\n0,text\n", "{text}") == {"1": "text"}
    assert asked(b"id;text\n1;a,text\n", "{text}") == {"1": "a,text"}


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
        (b'[{"id": 1, "text": "a"},\n]', "{text}", "not valid JSON", 2),
        (b'[{"id": 1, "text": "a"}, "b"]', "{text}", "Row 2 is 'b'", None),
        (b"id,Text,TEXT\n1,a,b\n", "{text}", "two columns: 'Text' .column 2. and 'TEXT'", None),
        (b"key,body\nx,y\nid,text\n1,a\n", "{text}", "Either line 1 or line 3 is the header", None),
        (b"Report\nid,body\n1,a\n", "{text}", "no column. There are: 'id', 'body'", None),
        (as_workbook(May=[["id", "text"]], June=[["id", "text"]]), "{text}", "--sheet one of: 'May', 'June'", None),
        (as_workbook(May=[["Report"], ["id", "text"], [1, "a"], [], [1, "b"]]), "{text}", "also on row 3", 5),
        (b"PAR1 and then nothing", "{text}", "starts as Parquet but is damaged", None),
        ("id,text\n1,é\n".encode() + b"2,\xe9\n", "{text}", "not valid UTF-8.*--encoding", 3),
        (b'id\ttext\n0\tx\n1\t"a\n2\tb"\n', "{text}", "several lines or is text", 3),
        (b"id,text\n1,a\n", "{text} { id }", "no column", None),
        (b"id,text\n1,a\n", "{text} {id:>3}", "no column", None),
        (b"id,text,Price ($)\n1,a,2\n", "{text} {price($)}", "no column", None),
        (b"PK\x03\x04", "{text}", "export it as CSV", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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


def test_a_cell_of_several_lines_does_not_make_the_next_row_the_header():
    with pytest.raises(TableError, match="--header-row 1 or --header-row 4"):
        asked(b'id,kind\n1,"a\r\nb"\n2,text\n3,image\n', "{text}")


def test_a_workbooks_whole_number_of_16_digits_gets_no_decimal_point():
    assert asked(as_workbook(Cards=[["text"], [4111111111111110]]), "{text}") == {"1": "4111111111111110"}
