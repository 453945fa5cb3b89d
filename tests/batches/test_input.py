import os
from pathlib import Path

import pytest

from prefixq.batches.errors import BatchError, InvalidFileError, OptionError, TableError
from prefixq.batches.input import open_input
from prefixq.batches.options import InputOptions, RequestChanges
from tests.support.processes import CHAT, jsonl, line, parse_jsonl


def requests_of(path, **options):
    with open_input(path, InputOptions(**options)) as source:
        return parse_jsonl(source.file.read())


def test_options_shape_the_request_of_every_row(tmp_path):
    (tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    changes = RequestChanges(choices=["yes", "no"], no_thinking=True, body={"seed": 1})
    first, second = requests_of(tmp_path / "in.csv", prompt="{text}?", system="Be fair.", changes=changes, limit=2)
    assert (first["custom_id"], second["custom_id"], first["url"]) == ("1", "2", CHAT)
    assert first["body"] == {
        "messages": [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "a?"}],
        "temperature": 0,
        "seed": 1,
        "structured_outputs": {"choice": ["yes", "no"]},
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_changes_replace_the_fields_of_a_batch_file(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a", max_completion_tokens=2), line("b")]))
    changes = RequestChanges(body={"max_tokens": 9}, model="other")
    assert requests_of(tmp_path / "in.jsonl", changes=changes, limit=1) == [line("a", max_tokens=9, model="other")]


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
        with open_input(tmp_path / "in.csv", InputOptions(prompt="{text}", encoding=encoding), notices.append):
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
        ("text\na\n", {"prompt": "{text}", "changes": RequestChanges(body={"temprature": 1})}, OptionError, "tempr"),
        ("text\na\n", {"prompt": "{text}", "changes": RequestChanges(choices=["a", ""])}, OptionError, "choice"),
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
