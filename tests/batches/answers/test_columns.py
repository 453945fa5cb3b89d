import json
from typing import Literal

import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from tests.support.processes import parse_jsonl
from tests.support.tables import write_back


@pytest.fixture
def columns(tmp_path):
    def of(rows, answers, output="out.jsonl", **options):
        (tmp_path / "in.csv").write_text("text\n" + "a\n" * rows)
        written = write_back(tmp_path / "in.csv", tmp_path / output, answers, **options)
        return parse_jsonl(written.read_text()) if output == "out.jsonl" else pq.read_table(written)

    return of


def test_confidence_is_the_answers_probability(columns):
    (row,) = columns(1, [("no", [0.6, 0.4])], choices="yes,no", probabilities=True)
    assert list(row) == ["text", "answer", "confidence", "p_yes", "p_no", "finish_reason", "error"]
    assert list(row.values())[1:5] == ["no", pytest.approx(0.4), pytest.approx(0.6), pytest.approx(0.4)]


def test_calibration_takes_each_choices_mean_logprob_off_whatever_the_order_of_the_rows(columns):
    answers = [("yes", [0.9, 0.1]), ("yes", [0.6, 0.4]), ("yes", [0.99, 0.01])]
    rows = columns(3, answers, choices="yes,no", calibrate=True)
    odds = [yes / no for _, (yes, no) in answers]
    bias = (odds[0] * odds[1] * odds[2]) ** (1 / 3)
    assert [row["p_yes"] for row in rows] == pytest.approx([each / (each + bias) for each in odds])
    assert [row["answer"] for row in rows] == ["no", "no", "yes"]
    assert all(row["confidence"] == row[f"p_{row['answer']}"] for row in rows)
    assert columns(3, answers[::-1], choices="yes,no", calibrate=True) == rows[::-1]


class Place(BaseModel):
    city: str


class Ticket(BaseModel):
    text: Literal["short", "long"]
    count: int | None
    price: float
    tags: list[str]
    place: Place
    note: str | None = None


TICKET = {"text": "short", "count": None, "price": 3, "tags": ["x"], "place": {"city": "Oslo"}}


def test_each_property_is_a_typed_column_and_cut_off_json_is_an_error(columns):
    answers = [json.dumps(TICKET), ('{"text": "sh', None, "length")]
    whole, cut = columns(2, answers, schema=Ticket)
    assert whole == TICKET | {"text": "a", "text_2": "short", "note": None, "finish_reason": "stop", "error": None}
    assert (cut["text_2"], cut["finish_reason"], "Raise max_tokens" in cut["error"]) == (None, "length", True)
    schema = columns(2, answers, "out.parquet", schema=Ticket).schema
    assert [str(each) for each in schema.types[1:6]] == ["string", "int64", "double", "list<element: string>", "string"]


def test_each_question_has_columns_of_its_name_and_errors_name_their_questions(columns):
    questions = {
        "stars": {"question": "How good?", "choices": [1, 2]},
        "place": {"question": "Where?", "schema": Place},
        "age": {"question": "How old?", "schema": {"type": "integer"}},
        "why": "Why?",
    }
    answers = [("2", [0.25, 0.75]), '{"city": "Oslo"}', ("12", None, "length"), "Because."]
    (row,) = columns(1, answers, questions=questions, probabilities=True)
    assert row.pop("error").startswith("age: The answer was cut off")
    probabilities = {"stars_confidence": 0.75, "stars_p_1": 0.25, "stars_p_2": 0.75}
    others = {"place_city": "Oslo", "age": None, "why": "Because.", "finish_reason": "stop length"}
    assert row == pytest.approx({"text": "a", "stars": 2} | probabilities | others)
