"""Label a table with and without calibration, with its classes even and skewed, and print the rows that are right."""

import argparse
import csv
from collections import Counter
from pathlib import Path

import prefixq

Rows = list[dict[str, str]]


def subset(rows: Rows, quotas: dict[str, int]) -> Rows:
    """Returns the first so many rows of each intent."""
    seen: Counter[str] = Counter()
    kept = []
    for row in rows:
        seen[row["intent"]] += 1
        if seen[row["intent"]] <= quotas.get(row["intent"], 0):
            kept.append(row)
    return kept


def mixes(rows: Rows, labels: list[str]) -> dict[str, list[Rows]]:
    """Each skewed mix has a table for each label that can lead it."""
    most = max(Counter(row["intent"] for row in rows).values())
    orders = [labels[first:] + labels[:first] for first in range(len(labels))]
    quotas = {
        f"one class has {most} rows, and each other 3": [most] + [3] * (len(labels) - 1),
        f"one class has {most} rows, and each other 1": [most] + [1] * (len(labels) - 1),
        f"two classes have {most} rows each, and the others none": [most, most],
        f"one class has all {most} rows": [most],
    }
    skewed = {
        name: [subset(rows, dict(zip(order, counts, strict=False))) for order in orders]
        for name, counts in quotas.items()
    }
    return {"even": [rows]} | skewed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--table", type=Path, required=True, help="a CSV file with the columns text and intent")
    parser.add_argument("--prompt", default="What is the intent of this bank customer's message? {text}")
    arguments = parser.parse_args()
    with arguments.table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["intent"] for row in rows})

    print("| classes | right as it is | right with `--calibrate` |\n| --- | --- | --- |")
    with prefixq.load(arguments.model) as service:
        for name, tables in mixes(rows, labels).items():
            cells = []
            for calibrate in (False, True):
                answered: Rows = []
                for table in tables:
                    answered += service.run(
                        table, prompt=arguments.prompt, choices=labels, probabilities=True, calibrate=calibrate
                    )
                right = sum(row["answer"] == row["intent"] for row in answered)
                cells.append(f"{right} of {len(answered)} ({right / len(answered):.0%})")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
