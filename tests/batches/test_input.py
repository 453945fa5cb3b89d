import os
from pathlib import Path

import pytest

from prefixq.batches.errors import BatchError, InvalidFileError, OptionError, TableError
from prefixq.batches.input import open_input
from prefixq.batches.options import input_options
from tests.support.processes import CHAT, jsonl, line, parse_jsonl
from tests.support.tables import as_csv, as_workbook


def requests_of(path, model=None, **options):
    with open_input(path, input_options(options, model)) as source:
        return parse_jsonl(source.file.read())


def test_options_shape_the_request_of_every_row(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    changes = {"choices": ["yes", "no"], "no_thinking": True, "body": {"seed": 1}}
    first, second = requests_of(tmp_path / "in.csv", prompt="{text}?", system="Be fair.", limit=2, **changes)
    assert (first["custom_id"], second["custom_id"], first["url"]) == ("1", "2", CHAT)
    assert first["body"] == {
        "messages": [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "a?"}],
        "temperature": 0,
        "seed": 1,
        "reuse_answers": True,
        "structured_outputs": {"choice": ["yes", "no"]},
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_changes_replace_the_fields_of_a_batch_file(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a", max_completion_tokens=2), line("b")]))
    changed = requests_of(tmp_path / "in.jsonl", body={"max_tokens": 9}, model="other", limit=1)
    assert changed == [line("a", max_tokens=9, model="other")]


def test_each_question_follows_its_rows_prompt(tmp_path):
    (tmp_path / "in.csv").write_text("key,text\nx,a\n")
    questions = {"late": "Late?", "own": {"question": "Is it {key}?", "choices": [True, False]}}
    lines = requests_of(tmp_path / "in.csv", prompt="{text}", questions=questions, id_column="key", probabilities=True)
    assert [(each["custom_id"], each["body"]["messages"][0]["content"]) for each in lines] == [
        ("x:late", "a\n\nLate?"),
        ("x:own", "a\n\nIs it x?"),
    ]
    assert [each["body"].get("logprobs") for each in lines] == [None, True]
    assert lines[1]["body"]["structured_outputs"] == {"choice": ["true", "false"]}


@pytest.mark.parametrize(
    ("ending", "kept", "choices"), [("Label: ", "Label:", [" y", " n"]), (":\n", ":\n", ["y", "n"])]
)
def test_a_raw_prompt_is_continued_by_a_word_and_its_cells_stay_text(tmp_path, ending, kept, choices):
    (tmp_path / "in.csv").write_text("text\na\n")
    (only,) = requests_of(tmp_path / "in.csv", prompt="{text}" + ending, raw=True, choices="y,n")
    assert (only["url"], only["body"]["prompt"], only["body"]["parse_special"]) == (
        "/v1/completions",
        f"a{kept}",
        False,
    )
    assert only["body"]["structured_outputs"] == {"choice": choices}


def test_a_pipe_is_read_as_a_file_is():
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(jsonl([line("a")]))
    with open(reader, "rb"):
        assert requests_of(Path(f"/dev/fd/{reader}")) == [line("a")]


def test_a_guessed_encoding_is_told_to_the_caller_and_nothing_is_printed(tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes("text\nCafé\n".encode("cp1252"))
    notices = []
    for encoding in (None, "cp1252"):
        with open_input(tmp_path / "in.csv", input_options({"prompt": "{text}", "encoding": encoding}), notices.append):
            pass
    assert notices == [f"{tmp_path}/in.csv is not UTF-8, and is read as Windows-1252; --encoding names another."]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("content", "options", "error", "message"),
    [
        ("text\na\n", {}, InvalidFileError, "give --prompt"),
        ("text\na\n", {"id_column": "text"}, OptionError, "need --prompt"),
        ("text\n", {"prompt": "{text}"}, BatchError, "in.csv has no rows"),
        ("text\na\nb,c\n", {"prompt": "{text}", "system": "{x}"}, TableError, "in.csv: --system names 'x'"),
        ("id,text\n1,a\n2,b,c\n", {"prompt": "{text}"}, TableError, "in.csv, line 3: The row has 3 cells"),
        ("text\na\n", {"prompt": "{text}", "encoding": "hex"}, TableError, "--encoding 'hex' is unknown"),
        ("text\na\n", {"prompt": "{text}", "body": {"temprature": 1}}, OptionError, "tempr"),
        ("text\na\n", {"prompt": "{text}", "choices": ["a", ""]}, OptionError, "choice"),
        ("id,text\n1,\n", {"prompt": "{text}"}, TableError, "No row can run"),
        ("text\na\n", {"prompt": "{text}", "sheet": "May"}, TableError, "--sheet is for workbooks"),
        ("text\na\n", {"prompt": "{text}", "choices": "a,b", "calibrate": True}, OptionError, "only one"),
        ("text\na\n", {"prompt": "{text}", "choices": "a,b", "calibrate": True, "body": {"n": 2}}, OptionError, "'n'"),
    ],
)
def test_what_cannot_run_is_refused_with_a_typed_error(tmp_path, content, options, error, message):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(error, match=message):
        requests_of(tmp_path / "in.csv", **options)


def test_a_malformed_file_gives_all_its_problems_and_details_the_first_ten(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a")] * 13))
    with pytest.raises(InvalidFileError, match=r"only the first 10 problems are shown.; nothing was run$") as refusal:
        requests_of(tmp_path / "in.jsonl")
    assert [problem.line for problem in refusal.value.problems] == list(range(2, 14))
    assert len(refusal.value.details()) == 10
    assert refusal.value.details()[0].startswith(f"{tmp_path}/in.jsonl, line 2: The custom_id 'a'")


@pytest.mark.parametrize("encode", [lambda rows: as_csv(rows).encode(), lambda rows: as_workbook(Sheet=rows)])
@pytest.mark.parametrize(("first_row", "is_told"), [(["id", "kind"], True), (["A title"], False)])
def test_full_rows_that_are_left_out_above_the_header_get_a_notice(tmp_path, encode, first_row, is_told):
    (tmp_path / "in").write_bytes(encode([first_row, [], ["2", "text"], ["3", "image"]]))
    notices = []
    with open_input(tmp_path / "in", input_options({"prompt": "{text}"}), notices.append):
        assert ["give --header-row 1" in notice for notice in notices] == [True] * is_told


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text\na\n", {"body": {"messages": [{"role": "user", "content": "Hello"}]}}, "replace every row's text"),
        ("text\na\n", {"body": ["max_tokens"]}, "--body must be a JSON object"),
        ("text\na\n", {"id_column": 0}, "--id-column must be a string"),
        ("", {}, "The table is empty"),
        ("[]\n", {}, "The table is empty"),
        ('["a", "b"]', {}, "Give each row as an object"),
        ('```json\n[{"text": "a"}]\n```', {}, "Markdown fence"),
        ('// exported\n{"text": "a"}\n', {}, "a comment"),
    ],
)
def test_a_slip_in_the_table_or_its_options_is_named(tmp_path, content, options, message):
    (tmp_path / "in").write_text(content)
    with pytest.raises(BatchError, match=message):
        requests_of(tmp_path / "in", prompt="{text}", **options)
