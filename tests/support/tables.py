"""Tables as users write them, and what is asked of their rows."""

import csv
import io
import math

import openpyxl

from prefixq.batches.changes import RequestChanges
from prefixq.batches.input import open_input
from prefixq.batches.options import input_options
from prefixq.batches.output import Layout
from prefixq.batches.questions import Questionnaire
from prefixq.batches.row_requests import RowRequests, wanted_columns
from prefixq.batches.tables.destination import Destination
from prefixq.batches.tables.reading import ReadOptions, read_table
from tests.support.processes import parse_jsonl


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def as_workbook(**sheets):
    """Takes each sheet's rows. It is written by another library than the product's."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def asked(content, prompt="{ticket text}", id_column=None, **reading):
    """Returns each row's user message, by its id."""
    questionnaire = Questionnaire(prompt=prompt, id_column=id_column)
    table = read_table(io.BytesIO(content), wanted_columns(questionnaire), ReadOptions(**reading))
    requests = [row.requests[0] for row in RowRequests(table, questionnaire, RequestChanges())]
    return {each.custom_id: each.body["messages"][0]["content"] for each in requests}


def result(custom_id, text, probabilities=None, finish_reason="stop"):
    """Returns the output line of a chat."""
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    if probabilities:
        choice["logprobs"] = {"choice_probabilities": [{"logprob": math.log(each)} for each in probabilities]}
    return {"custom_id": custom_id, "error": None, "response": {"body": {"choices": [choice]}}}


def write_back(path, output, answers, **options):
    """Gives the table's requests these answers in turn, each a text or the further arguments of `result`."""
    with open_input(path, input_options({"prompt": "{text}"} | options)) as source:
        ids = [line["custom_id"] for line in parse_jsonl(source.file.read())]
        pairs = zip(ids, answers, strict=False)
        results = [result(each, *([answer] if isinstance(answer, str) else answer)) for each, answer in pairs]
        layout = Layout.of(source)
        layout.check(Destination(output))
        layout.write(Destination(output), results)
    return output
