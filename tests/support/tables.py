"""Tables as users write them, and what is asked of their rows."""

import csv
import io

from prefixq.batches.tables.prompts import Template, row_requests
from prefixq.batches.tables.reading import read_table


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def asked(content, prompt="{ticket text}", id_column=None, encoding=None):
    """Returns each row's user message, by its id."""
    template = Template(prompt)
    table = read_table(io.BytesIO(content), template.names, encoding)
    return {
        each.custom_id: each.body["messages"][0]["content"] for each in row_requests(table, template, None, id_column)
    }
