"""Label a table with several wordings and scorings, and print the rows that each gets right and its log loss."""

import argparse
import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from numpy.typing import NDArray

from prefixq.protocol.endpoints.questions import ANSWER_START, QUESTION_START
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Request
from prefixq_engine.settings import EngineSettings
from prefixq_engine.tokens import Tokens, as_tokens
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.source import resolve
from prefixq_worker.dispatch.prompter import Prompter

Scores = NDArray[np.float64]
"""[rows, labels]. Logprobs, but for a constant in each row."""


@dataclass(frozen=True)
class Wording:
    question: str
    """What follows the row's text."""
    answer_start: str
    options: Sequence[str]


def wordings(question: str, labels: Sequence[str]) -> dict[str, Wording]:
    """The first is that of /v1/decisions."""
    asked = f"{QUESTION_START} {question}"
    spaced = [f" {label}" for label in labels]
    letters = ascii_uppercase[: len(labels)]
    lettered = "\n".join(f"{letter}. {label}" for letter, label in zip(letters, labels, strict=True))
    return {
        "prefixq's": Wording(asked, ANSWER_START, spaced),
        "without `Answer:`": Wording(asked, "", labels),
        "with the options listed": Wording(f"{asked} Answer with one of: {', '.join(labels)}.", ANSWER_START, spaced),
        "with a letter for each option": Wording(
            f"{asked}\n{lettered}\nAnswer with the letter.", ANSWER_START, [f" {letter}" for letter in letters]
        ),
    }


class Labeller:
    def __init__(self, model: str, threads: int | None, texts: Sequence[str]) -> None:
        file = read_gguf(resolve(model))
        self._engine = Engine(file, EngineSettings(cache_memory=2 << 30, threads=threads))
        self._prompter = Prompter(file.metadata, file.require("context_length"))
        self._texts = texts

    def weighed(self, wording: Wording, *, by_mean: bool) -> Scores:
        """The two scorings of /v1/decisions."""
        choices = self._choices(wording)
        requests = [
            Request(key, prompt, 0, choices=choices, weigh_choices=True, weigh_by_mean=by_mean)
            for key, prompt in enumerate(self._prompts(wording))
        ]
        answers = self._run(requests)
        return np.array([answer.choice_logprobs for answer in answers])

    def by_sums(self, wording: Wording) -> Scores:
        """The logprob of each option's whole text."""
        choices = self._choices(wording)
        whole = [as_tokens([*prompt, *choice]) for prompt in self._prompts(wording) for choice in choices]
        answers = iter(self._run([Request(key, tokens, 0, score_prompt=True) for key, tokens in enumerate(whole)]))
        sums = [
            [sum(entry.chosen for entry in next(answers).prompt_logprobs[-len(choice) :]) for choice in choices]
            for _ in self._texts
        ]
        return np.array(sums)

    def _choices(self, wording: Wording) -> list[list[int]]:
        return [self._engine.tokenizer.encode_fragment(option) for option in wording.options]

    def _prompts(self, wording: Wording) -> list[Tokens]:
        started = as_tokens(self._engine.tokenizer.encode_fragment(wording.answer_start))
        prompts = []
        for text in self._texts:
            messages = [{"role": "user", "content": f"{text}\n\n{wording.question}"}]
            _, prompt = self._prompter.read(
                "/v1/chat/completions", {"messages": messages, "reasoning_effort": "none"}, 0
            )
            prompts.append(np.concatenate([prompt, started]))
        return prompts

    def _run(self, requests: list[Request]) -> list[Completion]:
        self._engine.submit(requests)
        answers = {}
        while len(self._engine):
            for outcome in self._engine.step():
                if not isinstance(outcome, Completion):
                    raise SystemExit(outcome.message)
                answers[outcome.key] = outcome
        return [answers[request.key] for request in requests]


def figures(scores: Scores, truth: Sequence[int]) -> str:
    """Two cells: for the scores as they are, and with each label's mean over the rows taken off."""
    cells = []
    for variant in (scores, scores - scores.mean(0)):
        logprobs = variant - np.logaddexp.reduce(variant, axis=1, keepdims=True)
        right = int((logprobs.argmax(1) == truth).sum())
        cells.append(f"{right}, {-logprobs[range(len(truth)), truth].mean():.2f}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--table", type=Path, required=True, help="a CSV file with the columns text and intent")
    parser.add_argument("--question", default="What is the customer's intent?")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with arguments.table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["intent"] for row in rows})
    truth = [labels.index(row["intent"]) for row in rows]
    labeller = Labeller(arguments.model, arguments.threads, [row["text"].strip() for row in rows])

    print(f"Rows right of {len(rows)}, and log loss. Equal probabilities have a loss of {math.log(len(labels)):.2f}.\n")
    print("| wording | scoring | as it is | calibrated |\n| --- | --- | --- | --- |")
    for name, wording in wordings(arguments.question, labels).items():
        scorings = {
            "mean": labeller.weighed(wording, by_mean=True),
            "sum": labeller.by_sums(wording),
            "partings": labeller.weighed(wording, by_mean=False),
        }
        for scoring, scores in scorings.items():
            print(f"| {name} | {scoring} | {figures(scores, truth)} |", flush=True)


if __name__ == "__main__":
    main()
