import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixq.protocol.batch_file import Line, Survey, read_lines
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.errors import RequestError
from tests.support.processes import CHAT, jsonl, line

LINES = [line("1", "é \u2028 \x85 \x00"), line("2")]
CLEAN = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in LINES)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
        CLEAN.rstrip("\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("POST", "post").encode(),
        CLEAN.replace('"2"', "2").encode(),
        gzip.compress(CLEAN.encode()),
        gzip.compress(CLEAN.encode("utf-16")),
        b"".join(map(gzip.compress, CLEAN.encode().splitlines(keepends=True))),
    ],
    ids=lambda _: "",
)
def test_ordinary_variations_read_as_the_clean_file(content):
    read = [(each.custom_id, each.url, each.body) for each in read_lines(io.BytesIO(content), CHAT)]
    assert read == [(each["custom_id"], each["url"], each["body"]) for each in LINES]


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (b"[1]", "invalid_json_line"),
        (b'{"custom_id": ', "invalid_json_line"),
        (b"[" * 100_000, "invalid_json_line"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "invalid_json_line"),
        (b'{"custom_id": "caf\xe9"}', "invalid_encoding"),
        (jsonl([line("1")]), "duplicate_custom_id"),
        (jsonl([line(None)]), "missing_required_parameter"),
        (jsonl([line(["x"])]), "invalid_custom_id"),
        (jsonl([line("3") | {"method": "GET"}]), "invalid_method"),
        (jsonl([line("3", [1, 2])]), "invalid_url"),
        (b"x" * (33 << 20), "line_too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line_is_reported_with_its_number(bad, code):
    problems = Survey(io.BytesIO(CLEAN.encode() + b"\n" + bad), CHAT).problems
    assert [(problem.code, problem.line) for problem in problems] == [(code, 4)]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_line_with_too_many_values_fails_alone_under_its_id(order):
    large = line('é " }', messages=[{}] * 600_000)
    content = jsonl([dict(order(large.items())), line("2")])
    survey = Survey(io.BytesIO(content), CHAT)
    assert (survey.problems, survey.total) == ([], 2)
    first, second = read_lines(io.BytesIO(content), CHAT)
    assert (first.custom_id, second.body) == (large["custom_id"], line("2")["body"])
    with pytest.raises(RequestError, match="more than 500,000 objects"):
        Chat().parse(first.body)


def test_an_empty_file_is_reported():
    assert [problem.code for problem in Survey(io.BytesIO(b"\n"), None).problems] == ["empty_file"]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (json.dumps(LINES).encode(), "JSON array"),
        (json.dumps(LINES, indent=2).encode(), "JSON array"),
        (json.dumps(LINES[0], indent=2).encode(), "pretty-printed"),
        (CLEAN.replace("\n", "\r").encode(), "carriage return"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        (b"PK\x03\x04rest", "spreadsheet"),
        (gzip.compress(CLEAN.encode())[:-12], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_once(content, named):
    (problem,) = Survey(io.BytesIO(content), CHAT).problems
    assert named in problem.message


@given(
    st.lists(st.tuples(st.text(max_size=20), st.text()), min_size=1, max_size=5, unique_by=lambda pair: pair[0]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_any_text_comes_back_as_it_was_written(pairs, encoding, ending, pack):
    lines = [line(*pair) for pair in pairs]
    content = pack(ending.join(json.dumps(each, ensure_ascii=False) for each in lines).encode(encoding))
    read = [(each.custom_id, each.body) for each in read_lines(io.BytesIO(content), CHAT)]
    assert read == [(each["custom_id"], each["body"]) for each in lines]


@given(
    st.sampled_from([CLEAN.encode(), CLEAN.encode("utf-16"), gzip.compress(CLEAN.encode(), mtime=0)]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 40), st.binary(max_size=6)), max_size=4),
)
def test_a_damaged_file_gives_lines_or_problems_and_never_an_exception(content, edits):
    for at, removed, inserted in edits:
        content = content[:at] + inserted + content[at + removed :]
    survey = Survey(io.BytesIO(content), CHAT)
    assert survey.problems or all(isinstance(each, Line) for each in read_lines(io.BytesIO(content), CHAT))
    assert all(problem.message.endswith(".") for problem in survey.problems)
