import pytest

from prefixq.batches.errors import OptionError
from prefixq.batches.option_values import parse_body, parse_choices, text_or_file
from prefixq.batches.options import input_options


@pytest.mark.parametrize(
    ("text", "choices"), [("yes, no", ["yes", "no"]), ("[1,2.50]", ["1", "2.50"]), (' [ "a,b" ]', ["a,b"])]
)
def test_choices_stand_between_commas_or_in_any_json_list(text, choices):
    assert list(parse_choices(text)) == choices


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


def test_questions_come_from_options_and_files_and_the_common_choices_fill_the_gaps(tmp_path):
    (tmp_path / "q.json").write_text('[{"name": "n", "question": "How many?", "schema": {"type": "integer"}}]')
    given = {"prompt": "{text}", "ask": ["late = Is a=b?"], "questions": str(tmp_path / "q.json"), "choices": "y,n"}
    late, number = input_options(given).questionnaire.questions
    assert (late.name, late.text, late.choices, late.schema) == ("late", "Is a=b?", ("y", "n"), None)
    assert (number.name, number.choices, number.schema) == ("n", None, {"type": "integer"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": None, "ask": ["a=b"]}, "--ask is for tables, which need --prompt"),
        ({"ask": ["Is it late?"]}, "has no name"),
        ({"ask": ["a=b", "a=c"]}, "two questions are called 'a'"),
        ({"ask": ["a:b=c"]}, "no colon"),
        ({"ask": ["a=b"], "answer_column": "c"}, "leave --answer-column out"),
        ({"questions": '{"a": "b", "a": "c"}'}, "'a' twice"),
        ({"questions": {"a": {"question": "b", "choice": ["c"]}}}, "has 'choice'"),
        ({"questions": "absent.json"}, "cannot be read from absent.json"),
        ({"calibrate": True}, "need --choices"),
        ({"probabilities": True, "choices": list(range(256))}, "at most 255"),
        ({"choices": {"a", "b"}}, "must be a list"),
        ({"schema": '{"name": "x", "schema": {}}'}, "needs top-level properties"),
        ({"schema": {"properties": {"a": {}}}, "choices": "a,b"}, "not both"),
        ({"raw": True, "system": "Be fair."}, "--raw has no system message"),
        ({"fresh": True, "reuse_answers": True}, "not both"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(given, message):
    with pytest.raises(OptionError, match=message):
        input_options({"prompt": "{text}"} | given)
