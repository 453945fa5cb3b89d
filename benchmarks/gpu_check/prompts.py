"""The workloads as the engine's requests, and a vocabulary for them that needs no download."""

import json
from datetime import UTC, datetime
from functools import cache
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.random_model import CHATML
from benchmarks.workloads import WORKLOADS, batch
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request, Sampling
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.grammars.grammar import Grammar

MARKERS = ["<|im_start|>", "<|im_end|>"]


def bodies(workload: str, scale: float, seed: int = 0, model: str = "default") -> list[Any]:
    return [line["body"] for line in batch(workload, seed, scale, model)]


@cache
def vocabulary() -> dict[str, Any]:
    """Each word of the workloads becomes one token, as most are in a real vocabulary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    messages = [message for name in WORKLOADS for body in bodies(name, 0.125) for message in body["messages"]]
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{message['role']}\n{message['content']}" for message in messages], trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(trained["vocab"], key=trained["vocab"].get)
    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "token_type": [int(TokenType.CONTROL if token in MARKERS else TokenType.NORMAL) for token in tokens],
        "merges": [" ".join(pair) for pair in trained["merges"]],
        "eos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def requests(engine: Engine, workload: str, scale: float, seed: int = 0) -> list[Request]:
    """Their keys are their indices. They share no prefix with those of another workload or seed."""
    template = ChatTemplate(CHATML, {})
    now = datetime.now(UTC)
    return [
        Request(
            key,
            engine.tokenizer.encode(template.render(body["messages"], now, {})),
            body["max_tokens"],
            Sampling(body["temperature"], seed=body.get("seed")),
            ignore_eos=body["ignore_eos"],
            salt=f"{workload} {seed}",
            grammar=_grammar(body),
        )
        for key, body in enumerate(bodies(workload, scale, seed))
    ]


def _grammar(body: Any) -> str | None:
    if "response_format" not in body:
        return None
    grammar = Grammar()
    return grammar.text([grammar.json(body["response_format"]["json_schema"]["schema"])])
