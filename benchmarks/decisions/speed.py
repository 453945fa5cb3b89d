"""Time decisions with eight options on classify's prompts, against a generated `choice` of another checkout."""

import argparse
import os
import statistics
from pathlib import Path

from benchmarks.against_checkout import timed_in_slices
from benchmarks.contenders import Json
from benchmarks.workloads import HOW, batch

LABELS = HOW[:8]
QUESTION = "Which label?"


def as_decision(line: Json) -> Json:
    question = {"type": "choice", "instructions": QUESTION, "choices": [{"value": label} for label in LABELS]}
    body = {"model": "default", "input": line["body"]["messages"], "questions": [question]}
    return line | {"url": "/v1/decisions", "body": body}


def as_choice(line: Json, ending: str) -> Json:
    *earlier, last = line["body"]["messages"]
    messages = [*earlier, last | {"content": last["content"] + ending}]
    body = {"model": "default", "messages": messages, "temperature": 0, "structured_outputs": {"choice": LABELS}}
    return line | {"body": body}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--checkout", type=Path, required=True, help="the one that runs `choice`")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    lines = batch("classify")
    decisions = (Path(__file__).parents[2], [as_decision(line) for line in lines])
    print("| `choice` is | decisions' time over its: median (range) | tokens that each computed or generated |")
    print("| --- | --- | --- |")
    for name, ending in {"asked the same question": f"\n\nQuestion: {QUESTION}", "asked no question": ""}.items():
        choices = (arguments.checkout.resolve(), [as_choice(line, ending) for line in lines])
        rounds = [
            timed_in_slices([decisions, choices], arguments.model, arguments.threads) for _ in range(arguments.rounds)
        ]
        ratios = [ours.seconds / theirs.seconds for ours, theirs in rounds]
        tokens = " and ".join(f"{run.prefill_tokens + run.generated_tokens:,}" for run in rounds[0])
        print(
            f"| {name} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {tokens} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
