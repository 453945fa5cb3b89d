"""A trained Gemma 3 against llama.cpp, beyond its window. Runs only where these variables are set:

LLAMA_SERVER, a binary, and GEMMA3_GGUF, a small trained model such as the 270M.
"""

import os
import random
from pathlib import Path

import numpy as np
import pytest

from benchmarks.process import serving
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import complete, load, request

pytestmark = pytest.mark.skipif(
    not {"LLAMA_SERVER", "GEMMA3_GGUF"} <= os.environ.keys(), reason="LLAMA_SERVER or GEMMA3_GGUF is not set"
)

ANSWER_TOKENS = 48
ROUNDING = 0.05
"""Of the mean logprob. llama.cpp rounds each product's inputs to 8 bits."""


def diary(days):
    """Each sentence resembles earlier ones, so what follows depends on keys both inside the window and before it."""
    rng = random.Random(0)
    names = ["Ada", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana"]
    goods = ["apples", "nails", "candles", "maps", "ropes", "lemons", "books"]
    towns = ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quebec"]
    return " ".join(
        f"On day {day}, {rng.choice(names)} sold {rng.randint(2, 99)} {rng.choice(goods)} in {rng.choice(towns)}."
        for day in range(1, days + 1)
    )


@pytest.fixture(scope="module")
def path():
    return Path(os.environ["GEMMA3_GGUF"])


@pytest.fixture(scope="module")
def their_answer(path, tmp_path_factory):
    """A prompt of more than two windows, and the tokens that llama.cpp samples after it, with their logprobs."""
    window = read_gguf(path).require("attention.sliding_window")
    text = diary(days=window // 7)
    command = [os.environ["LLAMA_SERVER"], "-m", str(path), "--host", "127.0.0.1", "-c", str(4 * window), "-t", "1"]
    with serving(command, "/health", tmp_path_factory.mktemp("peer") / "log") as client:
        prompt = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        body = {"prompt": prompt, "n_predict": ANSWER_TOKENS, "n_probs": 1, "seed": 0, "ignore_eos": True}
        entries = client.post("/completion", json=body).raise_for_status().json()["completion_probabilities"]
    assert len(prompt) > 2 * window
    assert len(entries) == ANSWER_TOKENS
    return prompt, [entry["id"] for entry in entries], [entry["logprob"] for entry in entries]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_logprobs_beyond_the_window_are_llama_cpps(path, their_answer, dtype):
    prompt, tokens, expected = their_answer
    engine = load(path, cache_memory=512 << 20, dtype=dtype)
    (scored,) = complete(engine, [request(0, [*prompt, *tokens], 0, score_prompt=True)])
    ours = [entry.chosen for entry in scored.prompt_logprobs[-ANSWER_TOKENS:]]
    assert np.abs(np.subtract(ours, expected)).mean() < ROUNDING
