import io
import json

import pytest

from prefixq.protocol.batch_file import Survey, read_lines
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
    ],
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


def test_an_empty_file_is_reported():
    assert [problem.code for problem in Survey(io.BytesIO(b"\n"), None).problems] == ["empty_file"]
