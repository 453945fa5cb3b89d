import pytest

from prefixq.batches.errors import OptionError
from prefixq.batches.options import parse_body, parse_choices, text_or_file


@pytest.mark.parametrize(
    ("text", "choices"), [("yes, no", ["yes", "no"]), ("[1,2.50]", ["1", "2.50"]), (' [ "a,b" ]', ["a,b"])]
)
def test_choices_stand_between_commas_or_in_any_json_list(text, choices):
    assert parse_choices(text) == choices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_at_sign_names_a_file_unless_the_value_is_clearly_text(tmp_path, encoding):
    (tmp_path / "my rubric.txt").write_bytes("Be fair.\r\nCafé\r\n".encode(encoding))
    assert text_or_file(f"@{tmp_path}/my rubric.txt", "--system") == "Be fair.\nCafé"
    assert text_or_file("@{user} wrote", "--prompt") == "@{user} wrote"


def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path):
    with pytest.raises(OptionError, match=r"--system cannot be read from .*absent.txt: No such file"):
        text_or_file(f"@{tmp_path}/absent.txt", "--system")
    (tmp_path / "rubric.txt").write_bytes("Café".encode("cp1252"))
    with pytest.raises(OptionError, match="it is not UTF-8"):
        text_or_file(f"@{tmp_path}/rubric.txt", "--system")


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_body, "{max_tokens: 1}", "--body is not valid JSON"),
        (parse_body, "[1]", "--body must be a JSON object"),
        (parse_choices, "[a],[b]", "JSON list"),
        (parse_choices, "[null]", "JSON list"),
    ],
)
def test_a_malformed_option_is_refused(parse, text, message):
    with pytest.raises(OptionError, match=message):
        parse(text)
