"""A model with a real one's layers, heads and vocabulary size. It is narrow, since its weights are never used."""

import random
import string
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from benchmarks.gpu_check.prompts import vocabulary
from benchmarks.gpu_check.shapes import Sizes, shape_of
from benchmarks.random_model import start_file

WIDTH = 32
SPACE, LINE_BREAK = "Ġ", "Ċ"
"""As a byte-level vocabulary spells them."""
PUNCTUATION_SHARE = 0.04
"""Such tokens may end a JSON string, so a grammar has to try each of them. Qwen's vocabulary has about as many."""


def write_narrow_model(path: Path, sizes: Sizes, tokenizer: Mapping[str, Any] | None) -> None:
    """Without a `tokenizer`'s metadata, the vocabulary is made up."""
    shape = shape_of(replace(sizes, width=WIDTH, inner=WIDTH))
    writer = start_file(path, shape, tokenizer or _made_up_vocabulary(sizes.vocabulary))
    for name, dimensions in shape.tensors.items():
        writer.add_tensor(name, np.zeros(dimensions, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _made_up_vocabulary(size: int) -> dict[str, Any]:
    """The workloads' words, then random words and runs of punctuation."""
    metadata = dict(vocabulary())
    rng = random.Random(0)
    tokens = dict.fromkeys(metadata["tokenizer.ggml.tokens"])
    while len(tokens) < size:
        if rng.random() < PUNCTUATION_SHARE:
            text = rng.choices(string.punctuation + LINE_BREAK * 4 + '"' * 4, k=rng.randint(2, 5))
        else:
            text = rng.choices(string.ascii_lowercase, k=rng.randint(2, 10))
        tokens[rng.choice(["", SPACE]) + "".join(text)] = None
    types = metadata["tokenizer.ggml.token_type"]
    metadata["tokenizer.ggml.tokens"] = list(tokens)
    metadata["tokenizer.ggml.token_type"] = types + [int(TokenType.NORMAL)] * (size - len(types))
    return metadata
