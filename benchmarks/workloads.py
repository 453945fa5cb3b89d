"""Write a benchmark workload as an OpenAI batch file on standard output.

usage: python -m benchmarks.workloads NAME [--seed N] [--scale X] [--model NAME]

Every request is greedy (except `samples`) and sets ignore_eos (except `schema`), so all engines do the same work.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator

Messages = list[dict[str, str]]
Request = tuple[Messages, dict[str, object]]

WHO = "customer courier auditor manager supplier engineer tenant nurse pilot clerk buyer inspector".split()
DID = "reported returned approved delayed inspected replaced cancelled shipped questioned repaired".split()
WHAT = "invoice printer contract parcel engine window payment schedule battery licence order pump".split()
HOW = "damaged late urgent spare second missing expensive original noisy unsigned".split()
WHERE = "Lisbon Osaka Denver Nairobi Tallinn Quito Perth Leeds Pune Bergen".split()
WHY = [
    "because the price had changed",
    "after a long call with the office",
    "although nobody had asked for it",
    "before the end of the quarter",
    "while the warehouse was closed",
    "so that the work could go on",
]
TICKET_SCHEMA = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "enum": WHAT},
        "priority": {"type": "integer", "minimum": 1, "maximum": 5},
        "urgent": {"type": "boolean"},
        "summary": {"type": "string"},
    },
    "required": ["item", "priority", "urgent", "summary"],
    "additionalProperties": False,
}


def prose(rng: random.Random, sentences: int) -> str:
    pick = rng.choice
    return " ".join(
        f"In {pick(WHERE)} the {pick(WHO)} {pick(DID)} the {pick(HOW)} {pick(WHAT)} {pick(WHY)}."
        for _ in range(sentences)
    )


def say(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def classify(rng: random.Random, scale: float) -> Iterator[Request]:
    """Two long few-shot rubrics, each applied to many short tickets."""
    for task in ("urgency", "department"):
        shots = "\n".join(f"Ticket: {prose(rng, 2)}\nLabel: {rng.choice(HOW)}" for _ in range(24))
        for _ in range(round(48 * scale)):
            yield [say("system", f"Label by {task}.\n{shots}"), say("user", prose(rng, 2))], {"max_tokens": 4}


def docqa(rng: random.Random, scale: float) -> Iterator[Request]:
    """Several questions about each document, with document and question in one message."""
    for _ in range(round(8 * scale)):
        document = prose(rng, 56)
        for _ in range(8):
            question = f"{document}\n\nQuestion: is this true? {prose(rng, 1)}"
            yield [say("system", "Answer from the text."), say("user", question)], {"max_tokens": 32}


def agent(rng: random.Random, scale: float) -> Iterator[Request]:
    """Growing transcripts whose reminder moves to the newest turn, so each one forks mid-history."""
    system = say("system", prose(rng, 40))
    reminder = f"\n<system-reminder>{prose(rng, 3)}</system-reminder>"
    for _ in range(round(6 * scale)):
        history = [system]
        for _ in range(6):
            turn = prose(rng, 6)
            yield [*history, say("user", turn + reminder)], {"max_tokens": 24}
            history += [say("user", turn), say("assistant", prose(rng, 3))]


def samples(rng: random.Random, scale: float) -> Iterator[Request]:
    """Many sampled answers to a few long prompts: generation dominates."""
    for _ in range(round(2 * scale) or 1):
        messages = [say("user", prose(rng, 100) + "\n\nWrite a summary.")]
        for _ in range(24):
            yield messages, {"max_tokens": 64, "temperature": 0.8, "seed": rng.randrange(2**31)}


def unique(rng: random.Random, scale: float) -> Iterator[Request]:
    """Nothing to share: raw engine speed."""
    for _ in range(round(32 * scale)):
        yield [say("user", prose(rng, rng.randint(6, 18)))], {"max_tokens": 32}


def varied(rng: random.Random, scale: float) -> Iterator[Request]:
    """Nothing to share, and answers of 8 to 512 tokens, so that new prompts join a batch that is decoding."""
    for _ in range(round(64 * scale)):
        max_tokens = round(math.exp(rng.uniform(math.log(8), math.log(512))))
        yield [say("user", prose(rng, rng.randint(6, 18)))], {"max_tokens": max_tokens}


def schema(rng: random.Random, scale: float) -> Iterator[Request]:
    """Extraction from short tickets, with every token bound by a JSON schema."""
    instruction = say("system", f"Extract the item, its priority, whether it is urgent, and a summary. {prose(rng, 8)}")
    response_format = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": TICKET_SCHEMA}}
    for _ in range(round(64 * scale)):
        options = {"max_tokens": 96, "ignore_eos": False, "response_format": response_format}
        yield [instruction, say("user", prose(rng, 2))], options


WORKLOADS = {f.__name__: f for f in (classify, docqa, agent, samples, unique)}
GPU_WORKLOADS = WORKLOADS | {f.__name__: f for f in (varied, schema)}
"""The last two show the host's work between steps, which counts only when steps are as short as a GPU's."""
ONE_AT_A_TIME = "one at a time"
"""A few `unique` requests, each sent after the last one's answer."""


def batch(name: str, seed: int = 0, scale: float = 1.0, model: str = "default") -> list[dict[str, object]]:
    rng = random.Random(f"{name}-{seed}")
    requests = list(GPU_WORKLOADS[name](rng, scale))
    rng.shuffle(requests)
    return [
        {
            "custom_id": f"{name}-{i}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"model": model, "messages": messages, "temperature": 0, "ignore_eos": True, **options},
        }
        for i, (messages, options) in enumerate(requests)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=GPU_WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--model", default="default")
    for line in batch(**vars(parser.parse_args())):
        print(json.dumps(line))
